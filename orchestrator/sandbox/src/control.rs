//! One request to the guest daemon's control port, and its reply.

use std::io;

use aenv_common::{blocking, random_bytes, since_1970};
use aenv_guest_protocol::{CONTROL_PORT, Init, MAX_LINE_BYTES, Reply, Request};
use tokio::io::{AsyncBufReadExt, AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt, BufReader};

use crate::machine::Dialer;
use crate::record::Record;
use aenv_types::Drive;

/// The most characters of a guest's complaint that are passed on.
const MAX_MESSAGE_CHARS: usize = 1000;

/// What a guest that is no sandbox is told.
pub(crate) fn nobody() -> Init {
    Init { unix_time_ns: since_1970().as_nanos() as u64, entropy: random_bytes(), ..Init::default() }
}

/// Tells a guest the time and who it is; one that is being made into a template is nobody.
pub(crate) fn init(sandbox: Option<&Record>) -> Request {
    Request::Init(match sandbox {
        None => nobody(),
        Some(record) => Init {
            sandbox_id: record.id.clone(),
            template_id: record.template_id.clone(),
            access_token: record.ingress.access_token.as_ref().map(|token| token.expose().to_owned()),
            env: record.guest.env.clone(),
            default_user: record.guest.default_user.clone(),
            default_workdir: record.guest.default_workdir.clone(),
            mounts: record.guest.drives.iter().map(Drive::mount).collect(),
            ..nobody()
        },
    })
}

/// Succeeds if the daemon carried the request out.
pub(crate) async fn ask(dialer: &Dialer, request: &Request) -> io::Result<()> {
    match (ask_on(dialer.connect(CONTROL_PORT).await?, request).await, request) {
        (Err(error), Request::Trust { authority, .. })
            if error.get_ref().is_some_and(|why| why.is::<NeedsRoots>()) =>
        {
            let roots = Some(blocking(aenv_egress::system_roots_pem).await);
            ask_on(
                dialer.connect(CONTROL_PORT).await?,
                &Request::Trust { authority: authority.clone(), roots },
            )
            .await
        }
        (outcome, _) => outcome,
    }
}

#[derive(Debug, thiserror::Error)]
#[error("its image has no certificate authorities")]
struct NeedsRoots;

pub(crate) async fn ask_on(
    mut stream: impl AsyncRead + AsyncWrite + Unpin,
    request: &Request,
) -> io::Result<()> {
    let mut line = serde_json::to_vec(request)?;
    line.push(b'\n');
    stream.write_all(&line).await?;
    line.clear();
    if BufReader::new(stream.take(MAX_LINE_BYTES as u64)).read_until(b'\n', &mut line).await? == 0 {
        return Err(io::Error::other("its daemon closed the connection without an answer"));
    }
    let complaint = match (request, serde_json::from_slice(&line)) {
        (Request::Init(_), Ok(Reply::Ready { .. }))
        | (
            Request::Sync | Request::SyncDrives | Request::ReleaseDrives { .. } | Request::Trust { .. },
            Ok(Reply::Done),
        ) => {
            return Ok(());
        }
        (Request::Trust { roots: None, .. }, Ok(Reply::NeedsRoots)) => {
            return Err(io::Error::other(NeedsRoots));
        }
        (_, Ok(Reply::Failed { message })) => message,
        _ => "its daemon's answer makes no sense".to_owned(),
    };
    Err(io::Error::other(complaint.chars().take(MAX_MESSAGE_CHARS).collect::<String>()))
}
