//! A stand-in for `aenv-machine` in this crate's tests: its guests hold one number, and fail on demand.

use std::collections::BTreeMap;
use std::io;
use std::sync::{Arc, Mutex, Weak};

use aenv_common::lock;
use aenv_guest_protocol::{CONTROL_PORT, Init, Reply, Request};
pub use aenv_machine::{AfterCapture, Attachments, BootSpec, Shape};
use aenv_store::{Snapshot, UpperChain};
use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader};
use tokio::net::UnixStream;
use tokio::sync::watch;

#[derive(Debug, thiserror::Error)]
#[error("an injected fault")]
pub struct Error;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Fault {
    Start,
    Capture,
    /// A rewind in place fails halfway.
    Rewind,
    /// The journal cannot be written.
    Journal,
    /// Daemons refuse every request.
    Refusal,
    /// Daemons never answer.
    Silence,
}

#[derive(Default)]
pub struct World {
    pub fault: Option<Fault>,
    pub cpu: aenv_machine::Cpu,
    pub boots: usize,
    pub captures: usize,
    /// The most guests that captures have held frozen at once.
    pub most_frozen: usize,
    /// Whether machines can be rewound in place, and how many have been.
    pub rewinds_in_place: Option<usize>,
    /// For the next node to adopt.
    pub survivors: Vec<Machine>,
    guests: Vec<Weak<Mutex<Guest>>>,
}

#[derive(Default)]
pub struct Guest {
    /// All that its memory holds; a boot gives 0.
    pub value: u8,
    pub is_frozen: bool,
    pub is_torn: bool,
    pub identity: Init,
    pub owner: serde_json::Value,
    pub death: watch::Sender<bool>,
}

#[derive(Clone, Default)]
pub struct Host(pub Arc<Mutex<World>>);

#[derive(Clone)]
pub struct ForkPoint(Snapshot);

impl From<Snapshot> for ForkPoint {
    fn from(snapshot: Snapshot) -> ForkPoint {
        ForkPoint(snapshot)
    }
}

impl ForkPoint {
    pub async fn snapshot(&self) -> Result<Snapshot, Error> {
        Ok(self.0.clone())
    }
}

pub struct RewindPlan(Snapshot);

pub struct Machine {
    host: Host,
    guest: Arc<Mutex<Guest>>,
    snapshot: Snapshot,
}

pub struct Survivor<T> {
    pub owner: T,
    pub machine: Machine,
    pub is_frozen: bool,
    pub is_torn: bool,
    pub stored_fd: Option<std::os::fd::OwnedFd>,
}

#[derive(Clone)]
pub struct Brake;

impl Brake {
    pub fn set(&self, _: bool) {}

    pub fn is_gone(&self) -> bool {
        true
    }
}

#[derive(Clone)]
pub struct Dialer(Host, Weak<Mutex<Guest>>);

impl Host {
    /// The guests whose machines exist.
    pub fn guests(&self) -> Vec<Arc<Mutex<Guest>>> {
        lock(&self.0).guests.iter().filter_map(Weak::upgrade).collect()
    }

    async fn fails(&self, fault: Fault) -> Result<(), Error> {
        tokio::task::yield_now().await;
        if lock(&self.0).fault == Some(fault) { Err(Error) } else { Ok(()) }
    }

    pub async fn boot(&self, spec: BootSpec, attachments: Attachments) -> Result<Machine, Error> {
        lock(&self.0).boots += 1;
        let BootSpec { vcpus, memory_bytes, disks, modules, .. } = spec;
        let snapshot =
            Snapshot { machine_state: [0].into(), modules, ..Snapshot::of_disks(vcpus, memory_bytes, disks) };
        self.fork(&snapshot.into(), attachments).await
    }

    pub async fn adopt<T: serde::de::DeserializeOwned>(&self) -> Result<Vec<Survivor<T>>, Error> {
        let survivor = |machine: Machine| {
            let guest = lock(&machine.guest);
            let (owner, is_frozen) = (serde_json::from_value(guest.owner.clone()).unwrap(), guest.is_frozen);
            let is_torn = guest.is_torn;
            drop(guest);
            Survivor { owner, machine, is_frozen, is_torn, stored_fd: None }
        };
        Ok(std::mem::take(&mut lock(&self.0).survivors).into_iter().map(survivor).collect())
    }

    pub async fn cpu(&self, _: Shape) -> Result<aenv_machine::Cpu, Error> {
        Ok(lock(&self.0).cpu.clone())
    }

    pub fn warm_count(&self) -> usize {
        0
    }

    pub async fn keep_warm(&self, _: Shape, _: usize) -> Result<(), Error> {
        Ok(())
    }

    pub async fn fork(&self, ForkPoint(snapshot): &ForkPoint, _: Attachments) -> Result<Machine, Error> {
        self.fails(Fault::Start).await?;
        let guest = Arc::new(Mutex::new(Guest { value: snapshot.machine_state[0], ..Guest::default() }));
        lock(&self.0).guests.push(Arc::downgrade(&guest));
        Ok(Machine { host: self.clone(), guest, snapshot: snapshot.clone() })
    }
}

impl Machine {
    pub async fn wait_for_guest(&mut self) -> Result<(), Error> {
        Ok(())
    }

    pub async fn capture(&mut self, after: AfterCapture) -> Result<Snapshot, Error> {
        self.host.fails(Fault::Capture).await?;
        lock(&self.guest).is_frozen = matches!(after, AfterCapture::StayFrozen);
        let frozen = self.host.guests().iter().filter(|guest| lock(guest).is_frozen).count();
        let value = lock(&self.guest).value;
        let mut world = lock(&self.host.0);
        world.captures += 1;
        world.most_frozen = world.most_frozen.max(frozen);
        Ok(Snapshot { machine_state: [value].into(), ..self.snapshot.clone() })
    }

    pub fn make_adoptable(&mut self, owner: &impl serde::Serialize) -> Result<(), Error> {
        if lock(&self.host.0).fault == Some(Fault::Journal) {
            return Err(Error);
        }
        let mut guest = lock(&self.guest);
        (guest.owner, guest.is_torn) = (serde_json::to_value(owner).unwrap(), false);
        Ok(())
    }

    pub async fn capture_disks(&mut self, after: AfterCapture) -> Result<Snapshot, Error> {
        Ok(Snapshot { machine_state: [].into(), modules: None, ..self.capture(after).await? })
    }

    pub async fn fork_point(&mut self, _children: usize) -> Result<ForkPoint, Error> {
        self.capture(AfterCapture::Resume).await.map(ForkPoint)
    }

    pub async fn begin_capture(&mut self) -> Result<ForkPoint, Error> {
        self.fork_point(0).await
    }

    pub async fn plan_rewind(
        &mut self,
        target: &Snapshot,
        _: BTreeMap<usize, UpperChain>,
    ) -> Result<Option<RewindPlan>, Error> {
        lock(&self.guest).is_frozen = true;
        let fits = !target.machine_state.is_empty() && target.disks.len() == self.snapshot.disks.len();
        Ok(lock(&self.host.0).rewinds_in_place.filter(|_| fits).map(|_| RewindPlan(target.clone())))
    }

    pub async fn rewind(
        &mut self,
        RewindPlan(target): RewindPlan,
        owner: &impl serde::Serialize,
    ) -> Result<(), Error> {
        self.make_adoptable(owner)?;
        lock(&self.guest).is_torn = true;
        self.host.fails(Fault::Rewind).await?;
        lock(&self.host.0).rewinds_in_place.iter_mut().for_each(|count| *count += 1);
        let mut guest = lock(&self.guest);
        (guest.value, guest.is_frozen, guest.identity) = (target.machine_state[0], false, Init::default());
        self.snapshot = target;
        Ok(())
    }

    pub async fn working_set(&mut self) -> Result<aenv_store::WorkingSet, Error> {
        Ok(Default::default())
    }

    pub async fn resume(&mut self) -> Result<(), Error> {
        lock(&self.guest).is_frozen = false;
        Ok(())
    }

    pub async fn exited(&mut self) -> &'static str {
        let mut death = lock(&self.guest).death.subscribe();
        let _ = death.wait_for(|dead| *dead).await;
        "Kernel panic"
    }

    pub async fn last_disks(&mut self) -> Result<Vec<aenv_store::Stack>, Error> {
        Ok(self.snapshot.disks.clone())
    }

    pub async fn replace_disk(
        &mut self,
        drive: usize,
        stack: aenv_store::Stack,
        _: Option<UpperChain>,
    ) -> Result<(), Error> {
        self.snapshot.disks[drive] = stack;
        Ok(())
    }

    pub fn rejoin_chain(&mut self, _: usize, _: UpperChain) {}

    pub fn chain_position(&self, _: usize) -> Option<u64> {
        None
    }

    pub async fn set_free_bytes(&mut self, _: u64) -> Result<(), Error> {
        Ok(())
    }

    pub fn can_page_out(&self) -> bool {
        true
    }

    pub async fn page_out(&mut self, _: AfterCapture) -> Result<(), Error> {
        self.capture(AfterCapture::Resume).await.map(drop)
    }

    pub fn memory_check(&self) -> MemoryCheck {
        MemoryCheck
    }

    pub async fn page_in(&mut self) -> Result<(), Error> {
        Ok(())
    }

    pub fn brake(&self) -> Brake {
        Brake
    }

    pub fn close_console_input(&mut self) {}

    pub async fn kill(self) {}

    pub fn dialer(&self) -> Dialer {
        Dialer(self.host.clone(), Arc::downgrade(&self.guest))
    }

    /// No process has it, so its guest never computes.
    pub fn pid(&self) -> u32 {
        u32::MAX
    }

    pub fn console_tail(&self) -> String {
        String::new()
    }
}

impl Dialer {
    /// Only the control port listens.
    pub async fn connect(&self, port: u32) -> io::Result<UnixStream> {
        let (near, far) = UnixStream::pair()?;
        if port == CONTROL_PORT {
            tokio::spawn(self.clone().answer(BufReader::new(far)));
        }
        Ok(near)
    }

    async fn answer(self, mut stream: BufReader<UnixStream>) -> io::Result<()> {
        let mut line = String::new();
        stream.read_line(&mut line).await?;
        let fault = lock(&self.0.0).fault;
        let reply = match (fault, serde_json::from_str(&line)?, self.1.upgrade()) {
            (Some(Fault::Silence), ..) => None,
            (Some(Fault::Refusal), ..) | (.., None) => Some(Reply::Failed { message: "refused".into() }),
            (_, Request::Init(init), Some(guest)) => {
                lock(&guest).identity = init;
                Some(Reply::Ready { version: 1 })
            }
            _ => Some(Reply::Done),
        };
        match reply {
            Some(reply) => stream.write_all(format!("{}\n", serde_json::to_string(&reply)?).as_bytes()).await,
            None => stream.read_line(&mut line).await.map(drop),
        }
    }
}

pub struct MemoryCheck;

impl MemoryCheck {
    pub async fn pass(&self) {}
}
