//! The header of a virtio-vsock packet.

use vm_memory::{ByteValued, Le16, Le32, Le64};

pub const HOST_CID: u64 = 2;
/// Every guest has the same one, since each has a host of its own.
pub const GUEST_CID: u64 = 3;
pub const TYPE_STREAM: u16 = 1;

pub const OP_REQUEST: u16 = 1;
pub const OP_RESPONSE: u16 = 2;
pub const OP_RESET: u16 = 3;
pub const OP_SHUTDOWN: u16 = 4;
pub const OP_DATA: u16 = 5;
pub const OP_CREDIT_UPDATE: u16 = 6;
pub const OP_CREDIT_REQUEST: u16 = 7;

pub const WILL_NOT_RECEIVE: u32 = 1;
pub const WILL_NOT_SEND: u32 = 2;

pub const HEADER_BYTES: usize = size_of::<Header>();

/// The host's port and the guest's, which together name a connection.
pub type Ports = (u32, u32);

#[derive(Clone, Copy, Default)]
#[repr(C, packed)]
pub struct Header {
    pub source_cid: Le64,
    pub destination_cid: Le64,
    pub source_port: Le32,
    pub destination_port: Le32,
    pub len: Le32,
    pub kind: Le16,
    pub op: Le16,
    pub flags: Le32,
    /// How much the sender can hold.
    pub buffer_bytes: Le32,
    /// How much it has passed on so far, modulo 2^32.
    pub forwarded: Le32,
}

#[allow(unsafe_code)]
// SAFETY: it is integers without padding, so any bytes are a valid value.
unsafe impl ByteValued for Header {}

impl Header {
    pub fn to_guest((host_port, guest_port): Ports, op: u16) -> Self {
        Self {
            source_cid: HOST_CID.into(),
            destination_cid: GUEST_CID.into(),
            source_port: host_port.into(),
            destination_port: guest_port.into(),
            kind: TYPE_STREAM.into(),
            op: op.into(),
            ..Self::default()
        }
    }
}
