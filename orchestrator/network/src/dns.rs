//! The guests' name server: it passes on to the node's own servers what the policy allows.
//!
//! Queries leave from the host's namespace, so a server on the node's loopback or in a closed range works.

use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::sync::Arc;
use std::time::Duration;

use aenv_common::random_bytes;
use simple_dns::rdata::RData;
use simple_dns::{CLASS, OPCODE, Packet, PacketFlag, Question, RCODE, TYPE};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpStream, UdpSocket};
use tokio::sync::watch;
use tokio::task::JoinSet;
use tokio::time::{sleep, timeout};

use crate::Policy;
use crate::policy::Name;

const SERVER_TIMEOUT: Duration = Duration::from_secs(3);
const IDLE_TIMEOUT: Duration = Duration::from_secs(10);
const MAX_QUERY_BYTES: usize = 1232;
const MAX_DATAGRAM_BYTES: usize = 8192;
/// Each takes a socket of the node's.
pub const MAX_QUERIES_IN_FLIGHT: usize = 64;
/// How long a query keeps its place after its answer, which bounds a guest's rate and delays no answer.
const QUERY_REST: Duration = Duration::from_millis(10);

#[derive(Clone, Copy, PartialEq, Eq)]
enum Transport {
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
        let records = Packet::parse(&answer).map_err(io::Error::other)?.answers;
        let address = |data: &RData<'_>| {
            if let RData::A(a) = data { Some(Ipv4Addr::from_bits(a.address)) } else { None }
        };
        Ok(records.iter().filter_map(|record| address(&record.rdata)).collect())
    }

    async fn ask(&self, query: &[u8], transport: Transport) -> io::Result<Vec<u8>> {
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

    /// The answer to a guest's query, unless it is no query at all.
    async fn answer(
        &self,
        query: &[u8],
        transport: Transport,
        policy: &watch::Receiver<Policy>,
    ) -> Option<Vec<u8>> {
        let (packet, is_allowed) = screen(query, &policy.borrow())?;
        if !is_allowed {
            return refusal(packet, RCODE::Refused);
        }
        self.ask(query, transport).await.ok().or_else(|| refusal(packet, RCODE::ServerFailure))
    }
}

/// A guest's query, and whether it may be passed on.
pub fn screen<'a>(query: &'a [u8], policy: &Policy) -> Option<(Packet<'a>, bool)> {
    let packet = Packet::parse(query).ok().filter(|packet| !packet.has_flags(PacketFlag::RESPONSE))?;
    // Nothing but one plain question: the node's servers may trust it with updates and transfers.
    let is_allowed = matches!(packet.questions.as_slice(), [question] if {
        let name = Name::from_labels(question.qname.as_bytes());
        packet.opcode() == OPCODE::StandardQuery
            && !matches!(question.qtype, simple_dns::QTYPE::AXFR | simple_dns::QTYPE::IXFR)
            && policy.allows_lookup(name.as_ref())
    });
    Some((packet, is_allowed))
}

pub fn refusal(query: Packet, code: RCODE) -> Option<Vec<u8>> {
    let mut refusal = Packet::new_reply(query.id());
    refusal.set_flags(PacketFlag::RECURSION_AVAILABLE);
    *refusal.rcode_mut() = code;
    refusal.questions = query.questions;
    refusal.build_bytes_vec().ok()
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

async fn read_message(stream: &mut TcpStream, limit: usize) -> io::Result<Vec<u8>> {
    let len = usize::from(stream.read_u16().await?);
    if len > limit {
        return Err(io::ErrorKind::InvalidData.into());
    }
    let mut message = vec![0; len];
    stream.read_exact(&mut message).await?;
    Ok(message)
}

async fn write_message(stream: &mut TcpStream, message: &[u8]) -> io::Result<()> {
    stream.write_all(&[&(message.len() as u16).to_be_bytes(), message].concat()).await
}

/// Answers one guest's datagrams.
pub async fn serve_udp(socket: UdpSocket, resolver: Arc<Resolver>, policy: watch::Receiver<Policy>) {
    let socket = Arc::new(socket);
    let mut queries = JoinSet::new();
    loop {
        let mut query = Vec::with_capacity(MAX_QUERY_BYTES);
        let Ok((_, guest)) = socket.recv_buf_from(&mut query).await else { continue };
        while queries.try_join_next().is_some() {}
        if queries.len() >= MAX_QUERIES_IN_FLIGHT {
            queries.join_next().await;
        }
        let (socket, resolver, policy) = (socket.clone(), resolver.clone(), policy.clone());
        queries.spawn(async move {
            if let Some(answer) = resolver.answer(&query, Transport::Udp, &policy).await {
                let _ = socket.send_to(&answer, guest).await;
            }
            sleep(QUERY_REST).await;
        });
    }
}

/// Answers the queries on one of a guest's connections.
pub async fn serve_tcp(
    mut guest: TcpStream,
    resolver: Arc<Resolver>,
    policy: watch::Receiver<Policy>,
) -> io::Result<()> {
    loop {
        let query = timeout(IDLE_TIMEOUT, read_message(&mut guest, MAX_QUERY_BYTES)).await??;
        let answer =
            resolver.answer(&query, Transport::Tcp, &policy).await.ok_or(io::ErrorKind::InvalidData)?;
        timeout(IDLE_TIMEOUT, write_message(&mut guest, &answer)).await??;
        sleep(QUERY_REST).await;
    }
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

    #[tokio::test]
    async fn a_guest_that_asks_without_pause_is_slowed() {
        let (server, guest) =
            (UdpSocket::bind("127.0.0.1:0").await.unwrap(), UdpSocket::bind("127.0.0.1:0").await.unwrap());
        guest.connect(server.local_addr().unwrap()).await.unwrap();
        // A query without a question is refused, so no other server is asked.
        let (resolver, policy) =
            (Resolver(vec![guest.local_addr().unwrap()]), watch::channel(Policy::default()).1);
        tokio::spawn(serve_udp(server, Arc::new(resolver), policy));
        let (query, began) = (Packet::new_query(1).build_bytes_vec().unwrap(), std::time::Instant::now());
        for _ in 0..=10 * MAX_QUERIES_IN_FLIGHT {
            guest.send(&query).await.unwrap();
            guest.recv(&mut [0; 512]).await.unwrap();
        }
        assert!(began.elapsed() >= 10 * QUERY_REST);
    }
}
