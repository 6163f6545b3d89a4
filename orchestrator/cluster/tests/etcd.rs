//! The client, against a real etcd.
#![allow(clippy::unwrap_used)]

use std::process::Command;
use std::time::Duration;

use aenv_cluster::{Change, Etcd, EtcdConfig, Key, Member, Registration};
use aenv_test_support::etcd::Server;

fn config(server: &Server) -> EtcdConfig {
    // Nothing listens at the first.
    let endpoints = vec!["http://127.0.0.1:1".into(), format!(" {}/ ", server.url)];
    EtcdConfig { endpoints, cluster: "test".into(), ..EtcdConfig::default() }
}

fn key(number: usize) -> Key {
    Key::ApiKey(format!("{number:04}"))
}

#[tokio::test]
async fn a_follower_misses_nothing_across_pages_a_restart_and_a_compaction() {
    let mut server = Server::start().unwrap();
    let etcd = Etcd::new(config(&server)).unwrap();
    let mut writers = tokio::task::JoinSet::new();
    for first in 0..21 {
        let etcd = etcd.clone();
        writers.spawn(async move {
            for number in first * 100..(first + 1) * 100 {
                etcd.put(key(number), number.into()).await.unwrap();
            }
        });
    }
    writers.join_all().await;
    let other = Etcd::new(EtcdConfig { cluster: "other".into(), ..config(&server) }).unwrap();
    other.put(key(0), 0.into()).await.unwrap();

    let mut follower = etcd.follow(Key::ROUTES);
    let Change::All(pairs) = follower.next().await else { panic!() };
    assert!(pairs.iter().map(|pair| pair.parse::<usize>().unwrap()).eq(0..2100));
    etcd.put(Key::Changed, "elsewhere".into()).await.unwrap();
    etcd.put(key(7), "x".repeat(200_000).into()).await.unwrap();
    assert!(matches!(follower.next().await, Change::Put(pair) if Key::parse(&pair.key) == Some(key(7))));

    server.kill();
    assert!(etcd.get([key(7)]).await.unwrap_err().to_string().contains("etcd is unavailable"));
    server.revive().unwrap();
    etcd.put(key(2100), 0.into()).await.unwrap();
    let revision = etcd.list("none/").await.unwrap().1.to_string();
    assert!(
        Command::new("etcdctl")
            .args(["--endpoints", &server.url, "compact", &revision])
            .output()
            .unwrap()
            .status
            .success()
    );
    assert!(matches!(follower.next().await, Change::All(pairs) if pairs.len() == 2101));
}

#[tokio::test]
async fn a_lease_and_a_watch_outlive_a_member_that_hangs() {
    let server = Server::start().unwrap();
    let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
    let (address, real) = (listener.local_addr().unwrap(), server.url.replace("http://", ""));
    let (hang, hangs) = tokio::sync::watch::channel(false);
    tokio::spawn(async move {
        while let Ok((mut client, _)) = listener.accept().await {
            let (mut server, mut hangs) =
                (tokio::net::TcpStream::connect(&real).await.unwrap(), hangs.clone());
            tokio::spawn(async move {
                tokio::select! {
                    biased;
                    _ = async { hangs.wait_for(|hangs| *hangs).await.map(drop) } => std::future::pending().await,
                    _ = tokio::io::copy_bidirectional(&mut client, &mut server) => {}
                }
            });
        }
    });
    let endpoints = vec![format!("http://{address}"), server.url.clone()];
    let etcd = Etcd::new(EtcdConfig { endpoints, ..config(&server) }).unwrap();
    let registration = Registration { name: "a".into(), address, is_peer: false, is_inherited: false };
    let member = Member {
        etcd: etcd.clone(),
        tag: "aaaa".parse().unwrap(),
        registration,
        lease: Duration::from_secs(6),
    };
    let (lease, mut follower) = (member.enter().await.unwrap(), etcd.follow(Key::MEMBERS));
    assert!(matches!(follower.next().await, Change::All(pairs) if pairs.len() == 1));
    hang.send_replace(true);
    // The watch is given up after longer than the lease lasts.
    tokio::select! {
        () = member.stay(lease) => panic!("the lease ran out"),
        () = tokio::time::sleep(Duration::from_secs(120)) => panic!("the watch stays with its member"),
        news = follower.next() => assert!(matches!(news, Change::All(pairs) if pairs.len() == 1)),
    }
}

#[tokio::test]
async fn tls_a_client_certificate_and_an_account_are_each_needed() {
    let dir = tempfile::tempdir().unwrap();
    let shell = |script: &str| {
        let output = Command::new("sh").args(["-ec", script]).current_dir(&dir).output().unwrap();
        assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    };
    shell(
        "new='openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 2'
         for ca in ca stranger; do $new -subj /O=$ca -keyout $ca.key -out $ca.pem; done
         $new -subj /O=leaf -keyout leaf.key -out leaf.pem -CA ca.pem -CAkey ca.key \
             -addext subjectAltName=IP:127.0.0.1 -addext basicConstraints=critical,CA:FALSE",
    );
    let flags = [("cert-file", "leaf.pem"), ("key-file", "leaf.key"), ("trusted-ca-file", "ca.pem")];
    let flags = flags.map(|(flag, name)| format!("--{flag}={}", dir.path().join(name).display()));
    let mut server =
        Server::start_with("https", [&flags[..], &["--client-cert-auth".into()]].concat()).unwrap();
    shell(&format!(
        "ctl='etcdctl --endpoints {} --cacert ca.pem --cert leaf.pem --key leaf.key'
         $ctl user add root:root; $ctl user grant-role root root;
         $ctl user add node:secret; $ctl role add aenv; $ctl user grant-role node aenv
         $ctl role grant-permission aenv --prefix readwrite aenv/; $ctl auth enable",
        server.url
    ));
    let read = |name: &str| std::fs::read_to_string(dir.path().join(name)).unwrap();
    let right = EtcdConfig {
        authority: Some(read("ca.pem")),
        identity: Some((read("leaf.pem"), read("leaf.key"))),
        account: Some(("node".into(), "secret".into())),
        ..config(&server)
    };
    for wrong in [
        EtcdConfig { authority: Some(read("stranger.pem")), ..right.clone() },
        EtcdConfig { identity: None, ..right.clone() },
        EtcdConfig { account: None, ..right.clone() },
        EtcdConfig { account: Some(("node".into(), "guess".into())), ..right.clone() },
    ] {
        assert!(Etcd::new(wrong).unwrap().put(key(0), 0.into()).await.is_err());
    }
    let etcd = Etcd::new(right).unwrap();
    let mut follower = etcd.follow(Key::ROUTES);
    for written in 0..2 {
        assert!(matches!(follower.next().await, Change::All(pairs) if pairs.len() == written));
        etcd.put(key(written), 0.into()).await.unwrap();
        assert!(matches!(follower.next().await, Change::Put(_)));
        // It forgets the tokens that it gave out.
        server.kill();
        server.revive().unwrap();
    }
}
