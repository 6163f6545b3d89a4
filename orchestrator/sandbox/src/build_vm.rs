//! A guest in which a builder changes a disk.
//!
//! It is no sandbox. No client sees it, and it is admitted whatever else runs, so the builder bounds their number.

use aenv_common::describe;
use aenv_guest_protocol::{ENVD_PORT, Init, Mount, Request};
use aenv_store::{Scope, Snapshot, Stack};
use aenv_types::{Egress, GuestSetup};
use bytes::Bytes;
use hyper::body::{Body, Incoming};
use hyper::header::HOST;

use crate::command::{self, Output};
use crate::control;
use crate::error::{Error, Result};
use crate::http::BoxError;
use crate::instance::Instance;
use crate::machine::AfterCapture;

/// A guest that was booted to be changed. It ends when this is dropped.
pub struct BuildVm {
    instance: Instance,
    /// The names of its drives, in their order.
    drives: Vec<String>,
    egress: Egress,
}

impl BuildVm {
    pub(crate) async fn mounting(
        mut instance: Instance,
        drives: Vec<String>,
        egress: &Egress,
    ) -> Result<BuildVm> {
        instance.require_authority(egress).await?;
        if !drives.is_empty() {
            let mounts =
                (0..drives.len()).map(|position| Mount { path: drive_path(position), ..Mount::default() });
            instance.ask(&Request::Init(Init { mounts: mounts.collect(), ..control::nobody() })).await?;
        }
        Ok(BuildVm { instance, drives, egress: egress.clone() })
    }

    /// Runs a command to its end. The error says how it failed.
    pub async fn run(&self, argv: &[String], setup: &GuestSetup, output: Output<'_>) -> Result<(), String> {
        command::run(&self.instance.client, argv, setup, output).await.map_err(|error| describe(&*error))
    }

    /// Sends a request to the guest's daemon, and gives the body of its success.
    pub async fn call<B>(&self, method: &str, target: &str, body: B) -> Result<Incoming, String>
    where
        B: Body<Data = Bytes, Error: Into<BoxError>> + Send + 'static,
    {
        let call = async {
            let request = hyper::Request::builder().method(method).uri(target).header(HOST, "localhost");
            let response = self.instance.client.send(ENVD_PORT as u16, request.body(body)?).await?;
            if response.status().is_success() {
                return Ok(response.into_body());
            }
            let refusal = crate::http::read_success(hyper::Response::new(response.into_body())).await?;
            let refusal: serde_json::Value = serde_json::from_slice(&refusal)?;
            Err::<_, BoxError>(format!("{:.1000}", refusal["message"].as_str().unwrap_or_default()).into())
        };
        call.await.map_err(|error| describe(&*error))
    }

    /// The disk as it is now, with all that has been written to it.
    pub async fn disk(&mut self) -> Result<Stack> {
        self.capture_disks().await.map(root_of)
    }

    /// The same for each of its drives, with its name.
    pub async fn drives(&mut self) -> Result<Vec<(String, Stack)>> {
        let disks = self.capture_disks().await?.disks.into_iter().skip(1);
        Ok(self.drives.iter().cloned().zip(disks).collect())
    }

    /// The node's certificate authority is in no layer of a build's.
    async fn capture_disks(&mut self) -> Result<Snapshot> {
        let had_authority = self.instance.take_authority_back().await?;
        self.instance.ask(&Request::Sync).await?;
        let disks = self.instance.capture(Scope::DiskOnly, AfterCapture::Resume).await?;
        if had_authority {
            self.instance.offer_authority(&self.egress).await;
        }
        Ok(disks)
    }

    /// Where the drive with this name is mounted.
    pub fn path_of(&self, name: &str) -> Result<String> {
        let position = self.drives.iter().position(|own| own == name);
        position.map(drive_path).ok_or_else(|| Error::Invalid(format!("the guest has no drive {name}")))
    }
}

pub(crate) fn drive_path(position: usize) -> String {
    format!("{}/{position}", aenv_guest_protocol::build::DRIVES)
}

pub(crate) fn root_of(snapshot: Snapshot) -> Stack {
    snapshot.disks.into_iter().next().unwrap_or_default()
}
