//! The few netlink requests that a sandbox's network needs, without starting a program for each.
//!
//! The kernel carries a request out while it is being sent, so no call waits for an answer to come.
//! A socket speaks to the namespace in which it was made, from whatever thread.

pub mod conntrack;
pub mod nftables;
pub mod route;

use std::io;
use std::os::fd::OwnedFd;

use rustix::net::{AddressFamily, Protocol, RecvFlags, SendFlags, SocketFlags, SocketType, sockopt};

const HEADER_BYTES: usize = 16;
const NESTED: u16 = libc::NLA_F_NESTED as u16;
const ACK: i32 = libc::NLM_F_ACK;
const CREATE: i32 = libc::NLM_F_CREATE;

/// A request that is being put together.
#[derive(Clone)]
struct Message(Vec<u8>);

impl Message {
    fn new(kind: u16, flags: i32, fixed_part: &[u8]) -> Self {
        let flags = (flags | libc::NLM_F_REQUEST) as u16;
        Self([&[0; 4][..], &kind.to_ne_bytes(), &flags.to_ne_bytes(), &[0; 8], fixed_part].concat())
    }

    fn bytes(mut self, bytes: &[u8]) -> Self {
        self.0.extend_from_slice(bytes);
        self
    }

    fn attribute(self, kind: u16, value: &[u8]) -> Self {
        self.framed(kind, |message| message.bytes(value))
    }

    fn text(self, kind: u16, value: &str) -> Self {
        self.framed(kind, |message| message.bytes(value.as_bytes()).bytes(&[0]))
    }

    fn nested(self, kind: u16, fill: impl FnOnce(Self) -> Self) -> Self {
        self.framed(kind | NESTED, fill)
    }

    /// What `fill` adds must stay under 64 KiB.
    fn framed(self, kind: u16, fill: impl FnOnce(Self) -> Self) -> Self {
        let start = self.0.len();
        let Self(mut bytes) = fill(self.bytes(&[0; 2]).bytes(&kind.to_ne_bytes()));
        let len = (bytes.len() - start) as u16;
        bytes[start..start + 2].copy_from_slice(&len.to_ne_bytes());
        bytes.resize(bytes.len().next_multiple_of(4), 0);
        Self(bytes)
    }

    fn finish(&self) -> impl Iterator<Item = u8> {
        (self.0.len() as u32).to_ne_bytes().into_iter().chain(self.0[4..].iter().copied())
    }
}

struct Socket(OwnedFd);

impl Socket {
    fn open(protocol: Option<Protocol>) -> io::Result<Self> {
        Ok(Self(rustix::net::socket_with(
            AddressFamily::NETLINK,
            SocketType::RAW,
            SocketFlags::CLOEXEC,
            protocol,
        )?))
    }

    /// Sends `messages` at once, and gives the bodies of the answers, or the first error among them.
    fn exchange(&mut self, messages: &[Message]) -> io::Result<Vec<Vec<u8>>> {
        let request: Vec<u8> = messages.iter().flat_map(Message::finish).collect();
        if request.len() > 64 << 10 {
            sockopt::set_socket_send_buffer_size_force(&self.0, request.len())?;
        }
        rustix::net::send(&self.0, &request, SendFlags::empty())?;
        let (mut bodies, mut failure) = (Vec::new(), None);
        let mut buffer = vec![0; 32 << 10];
        loop {
            let answers = match rustix::net::recv(&self.0, &mut buffer[..], RecvFlags::DONTWAIT) {
                Ok((len, _)) => &buffer[..len],
                Err(rustix::io::Errno::AGAIN) => return failure.map_or(Ok(bodies), Err),
                Err(error) => return Err(error.into()),
            };
            for (kind, body) in messages_in(answers) {
                match i32::from(kind) {
                    libc::NLMSG_ERROR | libc::NLMSG_DONE => {
                        let code = body.first_chunk().map_or(0, |code| i32::from_ne_bytes(*code));
                        failure = failure.or((code < 0).then(|| io::Error::from_raw_os_error(-code)));
                    }
                    _ => bodies.push(body.to_vec()),
                }
            }
        }
    }
}

/// The kinds and bodies of the messages in a datagram.
fn messages_in(mut bytes: &[u8]) -> impl Iterator<Item = (u16, &[u8])> {
    std::iter::from_fn(move || {
        let (header, rest) = bytes.split_first_chunk::<HEADER_BYTES>()?;
        let len = u32::from_ne_bytes([header[0], header[1], header[2], header[3]]) as usize;
        let body = &rest[..len.saturating_sub(HEADER_BYTES).min(rest.len())];
        bytes = rest.get(body.len().next_multiple_of(4)..).unwrap_or_default();
        Some((u16::from_ne_bytes([header[4], header[5]]), body))
    })
}

/// The kinds and values of the attributes in `bytes`.
fn attributes(mut bytes: &[u8]) -> impl Iterator<Item = (u16, &[u8])> {
    std::iter::from_fn(move || {
        let [len_low, len_high, kind_low, kind_high] = *bytes.first_chunk()?;
        let len = usize::from(u16::from_ne_bytes([len_low, len_high]));
        let value = bytes.get(4..len)?;
        bytes = bytes.get(len.next_multiple_of(4)..).unwrap_or_default();
        Some((u16::from_ne_bytes([kind_low, kind_high]), value))
    })
}
