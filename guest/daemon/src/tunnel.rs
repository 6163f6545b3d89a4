//! Carries the host's connections to TCP ports in the guest, also those bound to its loopback.

use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::rc::Rc;

use aenv_guest_protocol::{TUNNEL_OPEN, TUNNEL_REFUSED, network};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpStream, UnixStream};

use crate::Daemon;

const BUFFER_BYTES: usize = 32 << 10;

pub async fn serve(daemon: Rc<Daemon>, mut host: UnixStream) -> io::Result<()> {
    let port = host.read_u16().await?;
    daemon.note_activity();
    let has_network = daemon.machine.as_ref().is_some_and(|machine| machine.has_network);
    let loopback = [IpAddr::from(Ipv4Addr::LOCALHOST), Ipv6Addr::LOCALHOST.into()];
    for address in loopback.into_iter().chain(has_network.then_some(network::GUEST.into())) {
        if let Ok(mut service) = TcpStream::connect((address, port)).await {
            service.set_nodelay(true)?;
            host.write_u8(TUNNEL_OPEN).await?;
            let relay =
                tokio::io::copy_bidirectional_with_sizes(&mut host, &mut service, BUFFER_BYTES, BUFFER_BYTES);
            return relay.await.map(drop);
        }
    }
    host.write_u8(TUNNEL_REFUSED).await
}
