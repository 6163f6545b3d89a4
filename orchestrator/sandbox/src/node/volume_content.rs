//! A volume's files, without mounting it on the host.
//!
//! A guest daemon serves them: that of the running sandbox which has the volume for writing, so that each sees
//! the other's changes at once, or else a helper VM's. A write is answered only once it has been committed.

use std::sync::Arc;
use std::time::Duration;

use aenv_catalog::{Volume, VolumeUser};
use aenv_common::{describe, to_the_end};
use aenv_guest_protocol::ENVD_PORT;
use aenv_types::Secret;
use bytes::Bytes;
use hyper::body::{Body, Incoming};
use hyper::header::{HOST, HeaderValue};
use hyper::{Method, Request, Response};

use super::volumes::Volumes;
use crate::error::{Error, Result};
use crate::guest_client::{GuestClient, GuestClientError};
use crate::http::BoxError;
use crate::lifecycle::Event;
use crate::operation::Operation;
use crate::sandbox::Sandbox;

/// Keeps the guest that gave an answer, until the answer's body has been read.
pub struct Serving(#[expect(dead_code, reason = "it is only held")] pub(super) Box<dyn Send>);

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
                volumes.0.check_disk()?;
            }
            if let Some(sandbox) = volumes.writer_of(&volume) {
                match sandbox.client(writes).await {
                    Ok(client) => return through_sandbox(&sandbox, client, &volume, request).await,
                    // It runs, so a helper VM would show the volume without its latest writes.
                    Err(busy @ Error::Busy(_)) => return Err(busy),
                    Err(_) => {}
                }
            }
            let upload = writes.then(|| volume.attach(VolumeUser::Upload)).transpose()?;
            let helpers = &volumes.0.0.helpers;
            let helper = helpers.get(&volume).await?;
            let served = async {
                let response = send(&helper.client, 0, None, request).await?;
                if let Some(upload) = &upload {
                    helpers.commit(&helper, upload).await?;
                }
                Ok(response)
            };
            match served.await {
                Ok(response) => Ok((response, Serving(Box::new(helper)))),
                Err(error @ Error::Invalid(_)) => Err(error),
                Err(error) => {
                    // It may be dead, or hold what was never committed.
                    helpers.end(&volume, Some(&helper)).await;
                    Err(error)
                }
            }
        })
        .await
    }
}

async fn through_sandbox<B>(
    sandbox: &Sandbox,
    client: GuestClient,
    volume: &Volume,
    request: Request<B>,
) -> Result<(Response<Incoming>, Serving)>
where
    B: Body<Data = Bytes, Error: Into<BoxError>> + Send + 'static,
{
    let (record, writes) = (sandbox.record(), request.method() != Method::GET);
    let moved_on = || Error::Conflict(format!("sandbox {} left the volume meanwhile; try again", record.id));
    let position = record.guest.position_of(&volume.record.id).ok_or_else(moved_on)?;
    let response = send(&client, position, record.ingress.access_token.as_ref(), request).await?;
    if writes {
        let saved = sandbox.run(Operation::Plain(Event::SaveVolumes { flush: true })).await;
        saved.map_err(|error| if matches!(error, Error::NoSandbox { .. }) { moved_on() } else { error })?;
    }
    Ok((response, Serving(Box::new(client))))
}

async fn send<B>(
    client: &GuestClient,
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
    let time_limit = if request.method() == Method::PUT { Duration::MAX } else { client.time_limit };
    match tokio::time::timeout(time_limit, client.send(ENVD_PORT as u16, request)).await {
        Ok(Ok(response)) => Ok(response),
        Ok(Err(GuestClientError::Http(error))) if error.is_user() => {
            Err(Error::Invalid(format!("the body could not be read: {}", describe(&error))))
        }
        Ok(Err(error)) => Err(Error::Guest(describe(&error))),
        Err(_) => Err(Error::Unresponsive(time_limit.as_secs())),
    }
}
