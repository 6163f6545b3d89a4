//! The gateway's end of a connection's line. Calls take turns, and a caller may give up at any point.

use std::io::{self, ErrorKind};
use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;

use hyper::StatusCode;
use tokio::sync::{OwnedSemaphorePermit, Semaphore, mpsc, oneshot};

use crate::failure::Failure;
use crate::line::Line;
use crate::protocol::{Answer, Call, Outcome};

type Reply = (Answer, Option<OwnedFd>);
type Job = (Call, Option<OwnedFd>, oneshot::Sender<Reply>, Option<OwnedSemaphorePermit>);

/// The line closes with its last clone.
#[derive(Clone)]
pub struct Broker {
    jobs: mpsc::UnboundedSender<Job>,
    /// A call waits for its turn here and not in the queue, so one that is given up leaves nothing behind.
    turn: Arc<Semaphore>,
}

impl Broker {
    pub fn new(line: Line) -> Broker {
        let (sender, jobs) = mpsc::unbounded_channel();
        tokio::spawn(work(line, jobs));
        Broker { jobs: sender, turn: Arc::new(Semaphore::new(1)) }
    }

    /// Any answer but a refusal or a failure.
    pub async fn call(&self, call: Call, file: Option<OwnedFd>) -> Result<Reply, Failure> {
        let (sender, reply) = oneshot::channel();
        let _ = self.jobs.send((call, file, sender, self.turn.clone().acquire_owned().await.ok()));
        match reply.await.map_err(|_| Failure::bad_gateway("the node has closed the connection"))? {
            (Answer::Refused(why), _) => Err(Failure::new(StatusCode::FORBIDDEN, why)),
            (Answer::Failed(why), _) => Err(Failure::bad_gateway(why)),
            reply => Ok(reply),
        }
    }

    /// Makes a call that gets no answer.
    pub fn tell(&self, call: Call) {
        let _ = self.jobs.send((call, None, oneshot::channel().0, None));
    }

    /// Waits until the server has ended the connection.
    pub async fn closed(&self) {
        self.jobs.closed().await;
    }
}

/// For an answer that does not fit its call. A descriptor is missing if the process has run out of them.
pub fn unexpected() -> Failure {
    Failure::new(StatusCode::SERVICE_UNAVAILABLE, "the gateway has too many open files")
}

async fn work(line: Line, mut jobs: mpsc::UnboundedReceiver<Job>) -> io::Result<()> {
    loop {
        let job = tokio::select! {
            biased;
            // The server says nothing unasked, so this is the line's end.
            _ = line.receive::<Answer>() => None,
            job = jobs.recv() => job,
        };
        let Some((call, file, caller, _turn)) = job else { return Ok(()) };
        if call.is_answered() && caller.is_closed() {
            continue;
        }
        let reply = match line.send(&call, file.as_ref().map(AsFd::as_fd).as_slice()).await {
            Err(error) if error.kind() == ErrorKind::InvalidInput => {
                (Answer::Failed(error.to_string()), None)
            }
            Err(error) => return Err(error),
            Ok(()) if !call.is_answered() => continue,
            Ok(()) => line.receive().await.map(|(answer, mut descriptors)| (answer, descriptors.pop()))?,
        };
        // A request that nobody waits for any more must not keep its place among the sandbox's.
        if let Err((Answer::Begun(grant), _)) = caller.send(reply) {
            line.send(&Call::End(Outcome::of(grant.id)), &[]).await?;
        }
    }
}
