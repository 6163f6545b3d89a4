//! The server's end of one connection through the gateway: it answers the gateway's calls, and ends the connection when
//! the policy no longer allows it.
//!
//! The gateway is not trusted to keep to a policy. It names the host once, and gets connections and headers for that
//! host alone.

use std::collections::HashMap;
use std::fs::File;
use std::io;
use std::net::{Ipv4Addr, SocketAddrV4};
use std::os::fd::{AsFd, OwnedFd};
use std::sync::{Arc, Mutex};

use aenv_catalog::StoredExchange;
use aenv_common::{describe, lock};
use aenv_egress::Name;
use aenv_egress::protocol::{Answer, Call, Exchange, Mode, Outcome, Protocol, Route, Service, Tunnel};
use aenv_types::{Proxy, RecordingMode, now};
use tokio::net::TcpStream;
use tokio::sync::OwnedSemaphorePermit;

use crate::gate::connect;
use crate::log::{Contact, Kind};
use crate::netlink::conntrack::Flow;
use crate::permit::{Permit, Target};
use crate::policy::address_of;
use crate::rules;
use crate::session::{MAX_REQUESTS, Session};

/// Each takes a descriptor here, and three in the gateway.
pub const MAX_CONNECTIONS: usize = 1024;

/// The error is an [`Answer::Refused`] or an [`Answer::Failed`].
type Reply = Result<(Answer, Option<OwnedFd>), Answer>;

struct Connection<'a> {
    session: &'a Session,
    dialled: SocketAddrV4,
    /// The number of its entry in the log.
    entry: u64,
    /// Until the gateway has named the host, that of an early dial.
    permit: &'a Mutex<Option<Permit>>,
    is_opened: bool,
    /// By the numbers of their entries.
    requests: HashMap<u64, OwnedSemaphorePermit>,
    /// The recorded bodies that those requests read, so that other sandboxes find them on the disk.
    bodies: Vec<Arc<File>>,
}

/// Has the gateway serve one connection, for as long as the policy allows it.
pub async fn serve(session: Arc<Session>, guest: TcpStream, dialled: SocketAddrV4) -> io::Result<()> {
    let flow = Flow {
        protocol: libc::IPPROTO_TCP as u8,
        source_port: guest.peer_addr()?.port(),
        destination: dialled,
    };
    let (entry, mut policies) = (session.flows.entry_of(flow), session.policies.subscribe());
    let is_denied = session.policy().denies(*dialled.ip());
    session.log.change(entry, |contact| contact.is_allowed &= !is_denied);
    let line = session.gate.gateway.hand_over(guest.into_std()?.into(), dialled.port()).await;
    let line =
        line.inspect_err(|error| tracing::error!("the egress gateway takes no connection: {error}"))?;

    let permit = Mutex::new(None::<Permit>);
    let is_void = |policy: &Arc<_>| lock(&permit).as_ref().is_some_and(|permit| !permit.holds_under(policy));
    let mut connection = Connection {
        session: &session,
        dialled,
        entry,
        permit: &permit,
        is_opened: false,
        requests: HashMap::new(),
        bodies: Vec::new(),
    };
    let calls = async {
        loop {
            let (call, mut descriptors) = line.receive::<Call>().await?;
            let is_answered = call.is_answered();
            let (answer, file) =
                connection.answer(call, descriptors.pop()).await.unwrap_or_else(|refusal| (refusal, None));
            // The policy may have changed while the answer was being found.
            if is_void(&session.policy()) {
                return Ok(());
            }
            if is_answered {
                line.send(&answer, file.as_ref().map(AsFd::as_fd).as_slice()).await?;
            }
        }
    };
    tokio::select! {
        biased;
        () = async { drop(policies.wait_for(&is_void).await) } => Ok(()),
        ended = calls => ended,
    }
}

fn out_of_turn() -> Answer {
    Answer::Refused("the gateway has asked out of turn".into())
}

/// The guest reads the answer, so the node's paths and its repository's address go to the log alone.
fn storage_failure(what: &str) -> impl FnOnce(aenv_catalog::Error) -> Answer {
    move |error| {
        tracing::warn!("{what}: {}", describe(&error));
        Answer::Failed(format!("{what}; the node has logged why"))
    }
}

impl Connection<'_> {
    /// For a call that gets no answer, the result means nothing.
    async fn answer(&mut self, call: Call, file: Option<OwnedFd>) -> Reply {
        let opened = lock(self.permit).clone().filter(|_| self.is_opened);
        let recordings = &self.session.gate.records.recordings;
        let recording_for = |mode| {
            let recording = opened.as_ref().and_then(|permit| permit.policy.recording.as_ref());
            recording
                .filter(|recording| recording.mode == mode)
                .map(|recording| &recording.name)
                .ok_or_else(out_of_turn)
        };
        match (call, &opened) {
            (Call::Open { host, protocol }, None) => {
                self.open(host.as_deref().and_then(Name::parse), protocol).await
            }
            (Call::Dial, Some(permit)) => self.dial(permit).await,
            (Call::Dial, None) => {
                let permit = Permit::decide(self.session, self.dialled, None, Protocol::Other).await;
                self.dial(&self.hold(permit.map_err(Answer::Refused)?)).await
            }
            (Call::Begin { method, path }, Some(permit)) if permit.is_served => {
                self.begin(permit, method, path).await
            }
            (Call::End(outcome), _) => {
                self.end(outcome);
                Ok((Answer::Recorded, None))
            }
            (Call::Distrusted { is_certain }, Some(Permit { name: Some(name), is_cached: true, .. })) => {
                self.session.note_distrust(name, is_certain);
                Ok((Answer::Recorded, None))
            }
            (Call::Spool, _) => {
                recording_for(RecordingMode::Record)?;
                let file = recordings.spool().map_err(storage_failure("an answer cannot be recorded"))?;
                Ok((Answer::Spooled, Some(file.into())))
            }
            (Call::Record { key, exchange }, _) => {
                let (name, body) =
                    (recording_for(RecordingMode::Record)?, File::from(file.ok_or_else(out_of_turn)?));
                let Exchange { method, url, status, headers, bytes, digest } = exchange;
                let exchange =
                    StoredExchange { method, url, status, headers, bytes, digest, recorded_at: now() };
                let added = recordings.add(name, &key, exchange, body).await;
                added
                    .map(|()| (Answer::Recorded, None))
                    .map_err(storage_failure("an answer cannot be recorded"))
            }
            (Call::Replay(key), _) => {
                let found = recordings
                    .find(recording_for(RecordingMode::Replay)?, &key, self.session.gate.gateway.kept_free())
                    .await;
                let Some((exchange, body)) =
                    found.map_err(storage_failure("the recording cannot be read"))?
                else {
                    return Ok((Answer::Replayed(None), None));
                };
                let StoredExchange { method, url, status, headers, bytes, digest, .. } = exchange;
                let exchange = Exchange { method, url, status, headers, bytes, digest };
                self.bodies.drain(..self.bodies.len().saturating_sub(self.requests.len()));
                self.bodies.push(body.clone());
                Ok((Answer::Replayed(Some(exchange.into())), body.try_clone().ok().map(Into::into)))
            }
            _ => Err(out_of_turn()),
        }
    }

    fn hold(&self, permit: Permit) -> Permit {
        lock(self.permit).insert(permit).clone()
    }

    async fn open(&mut self, name: Option<Name>, protocol: Protocol) -> Reply {
        let decided = Permit::decide(self.session, self.dialled, name.clone(), protocol).await;
        self.session.log.change(self.entry, |contact| {
            contact.host = name.map(|name| name.as_str().into()).or(contact.host.take());
            (contact.is_allowed, contact.error) = (decided.is_ok(), decided.as_ref().err().cloned());
        });
        let permit = self.hold(decided.map_err(Answer::Refused)?);
        self.is_opened = true;
        if !permit.is_served {
            return Ok((Answer::Relay { is_as_dialled: matches!(permit.target, Target::Dialled) }, None));
        }
        let (host, mut identity) = (permit.host(), None);
        if protocol == Protocol::Https {
            let certified = self.session.gate.authority().await.and_then(|authority| {
                authority
                    .certify(&host)
                    .map_err(|error| format!("no certificate can be made for {host}: {error}"))
            });
            identity = Some(certified.inspect_err(|why| tracing::warn!("{why}")).map_err(Answer::Failed)?);
        }
        let mode = permit.policy.recording.as_ref().map_or(Mode::Live, |recording| match recording.mode {
            RecordingMode::Record => Mode::Record,
            RecordingMode::Replay => Mode::Replay(recording.name.clone()),
        });
        Ok((
            Answer::Serve(Box::new(Service {
                host,
                identity,
                mode,
                is_cached: permit.is_cached,
                guest: self.session.id,
            })),
            None,
        ))
    }

    async fn dial(&self, permit: &Permit) -> Reply {
        let dialled = self.connect(permit).await.inspect_err(|why| {
            self.session.log.change(self.entry, |contact| contact.error = Some(why.clone()));
        });
        let (server, route) = dialled.map_err(Answer::Failed)?;
        Ok((Answer::Dialled(route.into()), server.into_std().ok().map(Into::into)))
    }

    async fn connect(&self, permit: &Permit) -> Result<(TcpStream, Route), String> {
        let (gate, host, port) = (&self.session.gate, permit.host(), self.dialled.port());
        let (proxy, is_tls) = (permit.policy.proxy.as_deref(), permit.protocol == Protocol::Https);
        let addresses = match (&permit.target, &gate.endpoint, proxy) {
            (Target::Endpoint, Some(endpoint), _) => {
                let server = connect(&[*endpoint.address.ip()], endpoint.address.port()).await;
                let server = server.map_err(|error| format!("cannot connect to {host}: {error}"))?;
                return Ok((server, Route { tunnel: None, is_tls: endpoint.is_tls }));
            }
            (Target::Endpoint | Target::Recording, ..) => return Err("this connection leads nowhere".into()),
            (Target::Dialled, ..) => vec![*self.dialled.ip()],
            (Target::Named(found), ..) if !found.is_empty() => found.clone(),
            // The proxy looks the name up.
            (Target::Named(_), _, Some(_)) => Vec::new(),
            (Target::Named(_), _, None) => gate.locate(&host).await?,
        };
        if let Some(proxy) = proxy {
            let target = addresses.first().map_or(host, Ipv4Addr::to_string);
            let (server, tunnel) = self.connect_to_proxy(proxy, (target, port)).await?;
            return Ok((server, Route { tunnel: Some(tunnel), is_tls }));
        }
        let server = connect(&addresses, port)
            .await
            .map_err(|error| format!("cannot connect to {host}:{port}: {error}"))?;
        // It may then go on under a policy that allows this address, and no longer the name.
        if let (Some(Permit { target: Target::Named(found), .. }), true) =
            (&mut *lock(self.permit), !permit.is_served)
        {
            *found = Vec::from_iter(server.peer_addr().ok().and_then(|peer| match peer.ip() {
                std::net::IpAddr::V4(address) => Some(address),
                std::net::IpAddr::V6(_) => None,
            }));
        }
        Ok((server, Route { tunnel: None, is_tls }))
    }

    /// The errors leave out the proxy's address, which the guest is not to know.
    async fn connect_to_proxy(
        &self,
        proxy: &Proxy,
        target: (String, u16),
    ) -> Result<(TcpStream, Tunnel), String> {
        let (gate, unreachable) = (&self.session.gate, "the egress proxy cannot be reached");
        let (host, port) = address_of(proxy).ok_or(unreachable)?;
        let addresses = gate.locate(host).await.map_err(|_| unreachable)?;
        let server = connect(&addresses, port).await.map_err(|error| format!("{unreachable}: {error}"))?;
        let open = |(user, password): &(String, _)| {
            gate.records.keyring.open(password).map(|text| (user.clone(), text))
        };
        let account = proxy.account.as_ref().map(open).transpose();
        let account = account.map_err(|_| "the node cannot read the egress proxy's password")?;
        let tls = proxy
            .tls
            .as_ref()
            .map(|tls| (tls.server_name.clone().unwrap_or(host.into()), tls.authorities.clone()));
        Ok((server, Tunnel { target, account, tls }))
    }

    async fn begin(&mut self, permit: &Permit, method: String, path: String) -> Reply {
        let (session, request) = (self.session, Some((format!("{method:.32}"), format!("{path:.256}"))));
        let (host, port) = (Some(permit.host()), Some(self.dialled.port()));
        let id = session.log.add(Contact { host, port, request, ..Contact::new(Kind::Request, true) });
        if let Permit { name: Some(name), is_cached: true, protocol: Protocol::Https, .. } = permit {
            session.note_trust(name);
        }
        let begun = async {
            let place = session.requests.clone().try_acquire_owned();
            let place =
                place.map_err(|_| format!("a sandbox has at most {MAX_REQUESTS} requests under way"))?;
            // A header never leaves in the clear, unless the operator has chosen that for the endpoint.
            let is_private = permit.protocol == Protocol::Https || matches!(permit.target, Target::Endpoint);
            let (policy, name) = (session.policy(), permit.name.as_ref().filter(|_| is_private));
            let rules = name.filter(|_| !policy.is_replay()).and_then(|name| policy.rules_for(name));
            Ok((rules::grant(id, rules.unwrap_or_default(), &session.gate.records).await?, place))
        };
        let failed = |why: String| {
            session
                .log
                .change(id, |contact| (contact.status, contact.error) = (Some(502), Some(why.clone())));
            Answer::Failed(why)
        };
        let (grant, place) = begun.await.map_err(failed)?;
        self.requests.insert(id, place);
        Ok((Answer::Begun(grant), None))
    }

    fn end(&mut self, Outcome { id, status, source, bytes, error }: Outcome) {
        if self.requests.remove(&id).is_some() {
            self.bodies.retain(|_| !self.requests.is_empty());
            self.session.log.change(id, |contact| {
                (contact.status, contact.source, contact.received) = (status, source, bytes);
                contact.error = error.map(|error| format!("{error:.512}"));
            });
        }
    }
}
