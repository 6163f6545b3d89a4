//! Asking the node's name servers.
//!
//! Queries leave from the host's namespace, so a server on the node's loopback or in a closed range works.

use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::time::Duration;

use aenv_common::random_bytes;
use aenv_egress::Name;
use simple_dns::rdata::RData;
use simple_dns::{CLASS, Packet, PacketFlag, Question, TYPE};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpStream, UdpSocket};
use tokio::time::timeout;

const SERVER_TIMEOUT: Duration = Duration::from_secs(3);
const MAX_DATAGRAM_BYTES: usize = 8192;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Transport {
    Udp,
    Tcp,
}

/// The node's name servers; with none given, those of `/etc/resolv.conf` at the time.
pub struct Resolver(pub Vec<SocketAddr>);

impl Resolver {
    /// The IPv4 addresses of `name`.
    pub async fn addresses(&self, name: &Name) -> io::Result<Vec<Ipv4Addr>> {
        let mut query = Packet::new_query(u16::from_ne_bytes(random_bytes()));
        query.set_flags(PacketFlag::RECURSION_DESIRED);
        let name = simple_dns::Name::new_unchecked(name.as_str());
        query.questions.push(Question::new(name, TYPE::A.into(), CLASS::IN.into(), false));
        let query = query.build_bytes_vec().map_err(io::Error::other)?;
        let mut answer = self.ask(&query, Transport::Udp).await?;
        if simple_dns::header_buffer::has_flags(&answer, PacketFlag::TRUNCATION).unwrap_or(false) {
            answer = self.ask(&query, Transport::Tcp).await?;
        }
        Ok(addresses_in(&answer))
    }

    /// The first answer of any of the servers.
    pub async fn ask(&self, query: &[u8], transport: Transport) -> io::Result<Vec<u8>> {
        let servers = match self.0.as_slice() {
            [] => servers_in(&std::fs::read_to_string("/etc/resolv.conf").unwrap_or_default()),
            given => given.to_vec(),
        };
        let mut outcome = Err(io::ErrorKind::NotFound.into());
        for server in servers {
            outcome = timeout(SERVER_TIMEOUT, ask_one(server, query, transport))
                .await
                .unwrap_or_else(|late| Err(late.into()));
            if outcome.is_ok() {
                break;
            }
        }
        outcome
    }
}

/// The IPv4 addresses in an answer.
pub fn addresses_in(answer: &[u8]) -> Vec<Ipv4Addr> {
    let records = Packet::parse(answer).map(|packet| packet.answers).unwrap_or_default();
    let address =
        |data: &RData<'_>| if let RData::A(a) = data { Some(Ipv4Addr::from_bits(a.address)) } else { None };
    records.iter().filter_map(|record| address(&record.rdata)).collect()
}

fn servers_in(resolv_conf: &str) -> Vec<SocketAddr> {
    let server =
        |line: &str| match line.trim_start_matches('\u{feff}').split_whitespace().collect::<Vec<_>>()[..] {
            ["nameserver", address, ..] => Some(SocketAddr::new(address.parse().ok()?, 53)),
            _ => None,
        };
    let servers: Vec<SocketAddr> = resolv_conf.lines().filter_map(server).collect();
    // As libc does.
    if servers.is_empty() { vec![(Ipv4Addr::LOCALHOST, 53).into()] } else { servers }
}

async fn ask_one(server: SocketAddr, query: &[u8], transport: Transport) -> io::Result<Vec<u8>> {
    if transport == Transport::Tcp {
        let mut stream = TcpStream::connect(server).await?;
        write_message(&mut stream, query).await?;
        return read_message(&mut stream, u16::MAX.into()).await;
    }
    let any: IpAddr =
        if server.is_ipv4() { Ipv4Addr::UNSPECIFIED.into() } else { Ipv6Addr::UNSPECIFIED.into() };
    let socket = UdpSocket::bind((any, 0)).await?;
    socket.connect(server).await?;
    socket.send(query).await?;
    loop {
        let mut answer = Vec::with_capacity(MAX_DATAGRAM_BYTES);
        socket.recv_buf(&mut answer).await?;
        if answer.get(..2) == query.get(..2) {
            return Ok(answer);
        }
    }
}

pub async fn read_message(stream: &mut TcpStream, limit: usize) -> io::Result<Vec<u8>> {
    let len = usize::from(stream.read_u16().await?);
    if len > limit {
        return Err(io::ErrorKind::InvalidData.into());
    }
    let mut message = vec![0; len];
    stream.read_exact(&mut message).await?;
    Ok(message)
}

pub async fn write_message(stream: &mut TcpStream, message: &[u8]) -> io::Result<()> {
    stream.write_all(&[&(message.len() as u16).to_be_bytes(), message].concat()).await
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn reads_resolv_conf_as_people_save_it() {
        let servers =
            servers_in("\u{feff}nameserver 192.0.2.1\r\n# nameserver 192.0.2.2\n  nameserver\t::1 # local\n");
        assert_eq!(servers, ["192.0.2.1:53".parse().unwrap(), "[::1]:53".parse().unwrap()]);
    }
}
