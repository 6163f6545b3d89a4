//! Published ports: each connection to one goes to the container's port, through the node and the guest daemon.

use std::net::SocketAddr;

use anyhow::{Context, Result};
use tokio::net::TcpListener;
use tokio::task::JoinSet;

use super::ACCEPT_PAUSE;
use crate::client::Guest;

pub async fn listen(ports: Vec<(u16, SocketAddr)>) -> Result<Vec<(u16, TcpListener)>> {
    let mut listeners = Vec::new();
    for (port, address) in ports {
        listeners.push((
            port,
            TcpListener::bind(address)
                .await
                .with_context(|| format!("cannot publish a port on {address}"))?,
        ));
    }
    Ok(listeners)
}

/// Its connections end with it.
pub async fn forward(listener: TcpListener, guest: Guest, port: u16) {
    let mut connections = JoinSet::new();
    loop {
        let Ok((mut client, _)) = listener.accept().await else {
            tokio::time::sleep(ACCEPT_PAUSE).await;
            continue;
        };
        while connections.try_join_next().is_some() {}
        let guest = guest.clone();
        // If nothing listens there, the client's connection is closed, as Docker's own proxy would.
        connections.spawn_local(async move {
            client.set_nodelay(true)?;
            anyhow::Ok(tokio::io::copy_bidirectional(&mut client, &mut guest.connect(port).await?).await?)
        });
    }
}
