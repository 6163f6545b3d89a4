//! Guests that together outgrow their host, which is a memory cgroup around a real server.

use std::fs;
use std::path::PathBuf;

use aenv_baremetal::built_binary;

use super::*;

const GUESTS: u64 = 8;
const HOST_BYTES: u64 = 1536 << 20;
const MARK: Pages = Pages::run(0, 256);
/// 384 MiB for each guest, which is twice the host for all.
const HOGGED: Pages = Pages::run(256, 96 << 10);

struct Cgroup(PathBuf);

impl Cgroup {
    /// Only on version 1 are the VMMs inside the server's own cgroup.
    fn new() -> Option<Cgroup> {
        let cgroups = fs::read_to_string("/proc/self/cgroup").unwrap();
        let own = cgroups.lines().find_map(|line| line.split_once(":memory:/"))?.1;
        let dir = PathBuf::from(format!("/sys/fs/cgroup/memory/{own}/aenv-test-{}", std::process::id()));
        fs::create_dir(&dir).ok()?;
        fs::write(dir.join("memory.limit_in_bytes"), HOST_BYTES.to_string()).unwrap();
        Some(Cgroup(dir))
    }
}

impl Drop for Cgroup {
    fn drop(&mut self) {
        let children = fs::read_dir(&self.0).unwrap().flatten().map(|entry| entry.path());
        children.chain([self.0.clone()]).for_each(|dir| drop(fs::remove_dir(dir)));
    }
}

/// A pause breaks a request, and a resume is refused while there is no room. Clients send those again.
async fn insist(sandbox: &Value, command: Command, expected: u64) {
    let deadline = Instant::now() + Duration::from_secs(300);
    while let Err(error) = Api::connect().await.unwrap().expect(sandbox, command, expected).await {
        let error = error.to_string();
        assert!(!error.contains("the guest answered") && !error.contains("died"), "{error}");
        assert!(Instant::now() < deadline, "{error}");
        tokio::time::sleep(Duration::from_millis(100)).await;
    }
}

async fn outgrow(cgroup: &Cgroup) -> Result<()> {
    let mut command = std::process::Command::new("sh");
    command.args(["-c", r#"echo $$ >"$0" && exec "$@""#]).arg(cgroup.0.join("cgroup.procs"));
    command.arg(built_binary("aenv-server")?);
    let _server = Server::launch("/var/tmp".as_ref(), 512, None, command).await?;
    let (mut api, mut sandboxes) = (Api::connect().await?, Vec::new());
    for seed in 1..=GUESTS {
        sandboxes.push((api.create().await?.answer, seed));
        api.expect(&sandboxes[sandboxes.len() - 1].0, Command::Write(MARK, seed), 0).await?;
    }
    let mut seed = GUESTS;
    while api.metric("aenv_memory_pauses_total").await? == 0.0 {
        seed += 1;
        assert!(seed < GUESTS + 10, "no sandbox was paused");
        let write =
            async |(sandbox, _): &(Value, u64)| insist(sandbox, Command::Write(HOGGED, seed), 0).await;
        futures_util::future::join_all(sandboxes.iter().map(write)).await;
    }
    assert!(api.metric("aenv_page_outs_total").await? > 0.0);
    let mut logs = String::new();
    for (sandbox, mark) in &sandboxes {
        insist(sandbox, Command::Sum(MARK), MARK.sum_after_write(*mark)).await;
        insist(sandbox, Command::Sum(HOGGED), HOGGED.sum_after_write(seed)).await;
        logs += &api.about(sandbox, "GET", "/logs", Value::Null).await?.answer.to_string();
        api.about(sandbox, "DELETE", "", Value::Null).await?;
    }
    assert!(
        logs.contains("paused until traffic comes or there is room: the node is short of memory"),
        "{logs}"
    );
    Ok(())
}

#[test]
fn guests_that_all_allocate_at_once_are_paged_out_and_paused_and_none_is_killed() {
    let Some(cgroup) = Cgroup::new() else {
        use std::io::Write;
        let why =
            "NOT RUN: it needs version 1 of cgroups; tests/e2e/test_memory.py tests the same with Linux\n";
        return std::io::stderr().write_all(why.as_bytes()).unwrap();
    };
    crate::network::isolate().unwrap();
    tokio::runtime::Builder::new_current_thread()
        .enable_all()
        .build()
        .unwrap()
        .block_on(outgrow(&cgroup))
        .unwrap();
}
