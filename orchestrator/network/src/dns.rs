//! The guests' name server: it passes on to the node's own servers what the policy allows.
//!
//! It answers by itself for the private endpoint, and for every name in a replay.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use aenv_egress::Name;
use simple_dns::rdata::RData;
use simple_dns::{CLASS, OPCODE, Packet, PacketFlag, QTYPE, RCODE, ResourceRecord, TYPE};
use tokio::net::{TcpStream, UdpSocket};
use tokio::task::JoinSet;
use tokio::time::{sleep, timeout};

use crate::Policy;
use crate::gate::STAND_IN;
use crate::log::{Contact, Kind};
use crate::resolver::{Transport, addresses_in, read_message, write_message};
use crate::session::Session;

const IDLE_TIMEOUT: Duration = Duration::from_secs(10);
const MAX_QUERY_BYTES: usize = 1232;
/// Each takes a socket of the node's.
pub const MAX_QUERIES_IN_FLIGHT: usize = 64;
/// How long a query keeps its place after its answer, which bounds a guest's rate and delays no answer.
const QUERY_REST: Duration = Duration::from_millis(10);

/// The answer to a guest's query, unless it is no query at all.
async fn answer(session: Arc<Session>, query: Vec<u8>, transport: Transport) -> Option<Vec<u8>> {
    let policy = session.policy();
    let (packet, is_allowed) = screen(&query, &policy)?;
    let question = packet.questions.first();
    let name = question.and_then(|question| Name::from_labels(question.qname.as_bytes()));
    let shown = question.map(|question| {
        let labels = Vec::from_iter(question.qname.as_bytes().map(|label| label.escape_ascii().to_string()));
        format!("{:.255}", labels.join(".").to_ascii_lowercase())
    });
    let record_type = question.map(|question| match question.qtype {
        QTYPE::TYPE(known) => format!("{known:?}"),
        other => format!("{other:?}"),
    });
    let contact = Contact {
        host: shown,
        record_type,
        sent: query.len() as u64,
        ..Contact::new(Kind::Lookup, is_allowed)
    };
    let entry = session.log.add(contact);
    let answer = if !is_allowed {
        refusal(packet, RCODE::Refused)
    } else if policy.is_replay()
        || name.as_ref().is_some_and(|name| session.gate.endpoint_named(name).is_some())
    {
        stand_in(packet)
    } else {
        session
            .gate
            .resolver
            .ask(&query, transport)
            .await
            .ok()
            .or_else(|| refusal(packet, RCODE::ServerFailure))
    }?;
    let addresses = addresses_in(&answer);
    session.log.change(entry, |contact| {
        (contact.address, contact.received) = (addresses.first().copied(), answer.len() as u64);
    });
    if let Some(name) = name {
        session.looked_up(&name, &addresses);
    }
    Some(answer)
}

/// Says that the name has one address, which leads to the gateway.
fn stand_in(query: Packet) -> Option<Vec<u8>> {
    let mut reply = reply_to(query, RCODE::NoError);
    for question in reply.questions.iter().filter(|question| question.qtype == TYPE::A.into()) {
        // Nobody may keep it: the guest may next run without the recording.
        reply.answers.push(ResourceRecord::new(
            question.qname.clone(),
            CLASS::IN,
            0,
            RData::A(STAND_IN.into()),
        ));
    }
    reply.build_bytes_vec().ok()
}

/// A guest's query, and whether it may be passed on.
pub fn screen<'a>(query: &'a [u8], policy: &Policy) -> Option<(Packet<'a>, bool)> {
    let packet = Packet::parse(query).ok().filter(|packet| !packet.has_flags(PacketFlag::RESPONSE))?;
    // Nothing but one plain question: the node's servers may trust it with updates and transfers.
    let is_allowed = matches!(packet.questions.as_slice(), [question] if {
        let name = Name::from_labels(question.qname.as_bytes());
        packet.opcode() == OPCODE::StandardQuery
            && !matches!(question.qtype, QTYPE::AXFR | QTYPE::IXFR)
            && policy.allows_lookup(name.as_ref())
    });
    Some((packet, is_allowed))
}

fn reply_to(query: Packet, code: RCODE) -> Packet {
    let mut reply = Packet::new_reply(query.id());
    reply.set_flags(PacketFlag::RECURSION_AVAILABLE);
    *reply.rcode_mut() = code;
    reply.questions = query.questions;
    reply
}

pub fn refusal(query: Packet, code: RCODE) -> Option<Vec<u8>> {
    reply_to(query, code).build_bytes_vec().ok()
}

/// Answers one guest's datagrams.
pub async fn serve_udp(socket: UdpSocket, session: Arc<Session>) {
    serve_datagrams(socket, move |query| answer(session.clone(), query, Transport::Udp)).await;
}

async fn serve_datagrams<F>(socket: UdpSocket, answer: impl Fn(Vec<u8>) -> F)
where
    F: Future<Output = Option<Vec<u8>>> + Send + 'static,
{
    let socket = Arc::new(socket);
    let mut queries = JoinSet::new();
    loop {
        let mut query = Vec::with_capacity(MAX_QUERY_BYTES);
        let Ok((_, guest)) = socket.recv_buf_from(&mut query).await else { continue };
        while queries.try_join_next().is_some() {}
        if queries.len() >= MAX_QUERIES_IN_FLIGHT {
            queries.join_next().await;
        }
        let (socket, answer) = (socket.clone(), answer(query));
        queries.spawn(async move {
            if let Some(answer) = answer.await {
                let _ = socket.send_to(&answer, guest).await;
            }
            sleep(QUERY_REST).await;
        });
    }
}

/// Answers the queries on one of a guest's connections.
pub async fn serve_tcp(mut guest: TcpStream, session: Arc<Session>) -> io::Result<()> {
    loop {
        let query = timeout(IDLE_TIMEOUT, read_message(&mut guest, MAX_QUERY_BYTES)).await??;
        let answer =
            answer(session.clone(), query, Transport::Tcp).await.ok_or(io::ErrorKind::InvalidData)?;
        timeout(IDLE_TIMEOUT, write_message(&mut guest, &answer)).await??;
        sleep(QUERY_REST).await;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn a_guest_that_asks_without_pause_is_slowed() {
        let (server, guest) =
            (UdpSocket::bind("127.0.0.1:0").await.unwrap(), UdpSocket::bind("127.0.0.1:0").await.unwrap());
        guest.connect(server.local_addr().unwrap()).await.unwrap();
        tokio::spawn(serve_datagrams(server, |query| std::future::ready(Some(query))));
        let (query, began) = (Packet::new_query(1).build_bytes_vec().unwrap(), std::time::Instant::now());
        for _ in 0..=10 * MAX_QUERIES_IN_FLIGHT {
            guest.send(&query).await.unwrap();
            guest.recv(&mut [0; 512]).await.unwrap();
        }
        assert!(began.elapsed() >= 10 * QUERY_REST);
    }
}
