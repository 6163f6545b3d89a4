//! A volume's files, without mounting it on the host.
//!
//! A guest daemon serves them: that of the running sandbox which has the volume for writing, so that
//! each sees the other's changes at once, or else an *attendant*, a guest of `base` that is started for
//! the purpose and soon ended. A write is answered only once it has been committed.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Weak};
use std::time::Duration;

use aenv_common::describe;
use aenv_guest_protocol::{ENVD_PORT, Init, Mount, Request as Control};
use bytes::Bytes;
use hyper::body::{Body, Incoming};
use hyper::header::{HOST, HeaderValue};
use hyper::{Method, Request, Response};

use super::{User, Volume, Volumes};
use crate::driver::Operation;
use crate::egress::Egress;
use crate::error::{Error, Result};
use crate::http::BoxError;
use crate::launcher::Instance;
use crate::lifecycle::Kept;
use crate::link::{Link, LinkError};
use crate::machine::AfterCapture;
use crate::sandbox::Sandbox;
use crate::secret::Secret;
use crate::templates::BASE;
use crate::{control, to_the_end};

/// An attendant is ended once it has been unused for between one and two of these.
const LINGER: Duration = Duration::from_secs(10);

pub(super) struct Attendant {
    instance: tokio::sync::Mutex<Instance>,
    link: Link,
    used: AtomicBool,
}

/// Keeps the guest that gave an answer, until the answer's body has been read.
pub struct Serving(#[expect(dead_code, reason = "it is only held")] Box<dyn Send + Sync>);

impl Volumes {
    /// Passes a request of E2B's content API to a guest. Its URI is `/file`, `/dir` or `/path`, and a query.
    pub async fn content<B>(
        &self,
        volume: Arc<Volume>,
        request: Request<B>,
    ) -> Result<(Response<Incoming>, Serving)>
    where
        B: Body<Data = Bytes, Error: Into<BoxError>> + Send + 'static,
    {
        let volumes = self.clone();
        // A write that its guest has taken is committed, even if its client leaves.
        to_the_end(async move {
            let writes = request.method() != Method::GET;
            if writes && request.method() != Method::DELETE {
                volumes.0.launcher.admission.disk.check()?;
            }
            if let Some(sandbox) = volumes.writer_of(&volume) {
                match sandbox.link(writes).await {
                    Ok(link) => return through_sandbox(&sandbox, link, &volume, request).await,
                    // It runs, so an attendant would show the volume without its latest writes.
                    Err(busy @ Error::Busy(_)) => return Err(busy),
                    Err(_) => {}
                }
            }
            let _hold = writes.then(|| volume.hold(User::Upload)).transpose()?;
            let attendant = volumes.attendant(&volume).await?;
            let served = async {
                let response = send(&attendant.link, 0, None, request).await?;
                if writes {
                    attendant.commit(&volume).await?;
                }
                Ok(response)
            };
            match served.await {
                Ok(response) => Ok((response, Serving(Box::new(attendant)))),
                Err(error @ Error::Invalid(_)) => Err(error),
                Err(error) => {
                    // It may be dead, or hold what was never committed.
                    volume.contents.lock().await.attendant.take_if(|other| Arc::ptr_eq(other, &attendant));
                    Err(error)
                }
            }
        })
        .await
    }

    async fn attendant(&self, volume: &Arc<Volume>) -> Result<Arc<Attendant>> {
        let mut contents = volume.contents.lock().await;
        if let Some(attendant) = &contents.attendant {
            attendant.used.store(true, Ordering::Relaxed);
            return Ok(attendant.clone());
        }
        let (catalog, launcher) = (&self.0.catalog, &self.0.launcher);
        let mut snapshot = catalog.snapshot_to_start(&*catalog.resolve(BASE)?).await?;
        snapshot.disks.push(volume.load(&mut contents).await?);
        let seat = launcher.admission.take_seat()?;
        let mut instance = launcher.restore_internal(snapshot, &Egress::closed(), seat).await?;
        let mounts = vec![Mount { path: "/mnt".into(), ..Mount::default() }];
        instance.ask(&Control::Init(Init { mounts, ..control::nobody() })).await?;
        let attendant =
            Arc::new(Attendant { link: instance.link.clone(), instance: instance.into(), used: true.into() });
        contents.attendant = Some(attendant.clone());
        tokio::spawn(dismiss_when_unused(volume.clone(), Arc::downgrade(&attendant)));
        Ok(attendant)
    }
}

impl Attendant {
    async fn commit(self: &Arc<Self>, volume: &Volume) -> Result<()> {
        let mut contents = volume.contents.lock().await;
        // A successor has started from the volume as it was without this write.
        if !contents.attendant.as_ref().is_some_and(|current| Arc::ptr_eq(current, self)) {
            return Err(Error::Guest("another request to the volume failed; send this one again".into()));
        }
        let mut instance = self.instance.lock().await;
        instance.ask(&Control::SyncDrives).await?;
        let disks = instance.capture(Kept::Disks, AfterCapture::Resume).await?.disks;
        volume.store(&mut contents, &disks[1], None, None).await
    }
}

async fn dismiss_when_unused(volume: Arc<Volume>, attendant: Weak<Attendant>) {
    while attendant.strong_count() > 0 {
        tokio::time::sleep(LINGER).await;
        volume.contents.lock().await.attendant.take_if(|current| {
            let is_ours = std::ptr::eq(Arc::as_ptr(current), attendant.as_ptr());
            is_ours && Arc::strong_count(current) == 1 && !current.used.swap(false, Ordering::Relaxed)
        });
    }
}

async fn through_sandbox<B>(
    sandbox: &Sandbox,
    link: Link,
    volume: &Volume,
    request: Request<B>,
) -> Result<(Response<Incoming>, Serving)>
where
    B: Body<Data = Bytes, Error: Into<BoxError>> + Send + 'static,
{
    let (record, writes) = (sandbox.record(), request.method() != Method::GET);
    let moved_on = || Error::Conflict(format!("sandbox {} left the volume meanwhile; try again", record.id));
    let position = record.guest.position_of(&volume.record.id).ok_or_else(moved_on)?;
    let response = send(&link, position, record.ingress.access_token.as_ref(), request).await?;
    if writes {
        let saved = sandbox.run(Operation::SaveVolumes).await;
        saved.map_err(|error| if matches!(error, Error::NoSandbox { .. }) { moved_on() } else { error })?;
    }
    Ok((response, Serving(Box::new(link))))
}

async fn send<B>(
    link: &Link,
    position: usize,
    token: Option<&Secret>,
    mut request: Request<B>,
) -> Result<Response<Incoming>>
where
    B: Body<Data = Bytes, Error: Into<BoxError>> + Send + 'static,
{
    let uri = format!("/drives/{position}{}", request.uri());
    *request.uri_mut() = uri.parse().map_err(|_| Error::Invalid("the request's URL is too long".into()))?;
    request.headers_mut().insert(HOST, HeaderValue::from_static("localhost"));
    if let Some(token) = token.and_then(|token| token.expose().parse().ok()) {
        request.headers_mut().insert("x-access-token", token);
    }
    // An upload takes as long as its client does.
    let patience = if request.method() == Method::PUT { Duration::MAX } else { link.patience };
    match tokio::time::timeout(patience, link.send(ENVD_PORT as u16, request)).await {
        Ok(Ok(response)) => Ok(response),
        Ok(Err(LinkError::Http(error))) if error.is_user() => {
            Err(Error::Invalid(format!("the body could not be read: {}", describe(&error))))
        }
        Ok(Err(error)) => Err(Error::Guest(describe(&error))),
        Err(_) => Err(Error::Unresponsive(patience.as_secs())),
    }
}
