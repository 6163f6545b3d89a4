use std::io::{BufRead, BufReader, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::process::{Child, Stdio};
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::{Duration, Instant};

use aenv_image::{Credentials, Error, RemoteBlob};
use serde_json::{Value, json};

use super::*;

const SIZE: DiskSize = DiskSize::Exactly(GIB);
/// `ann:secret`
const ACCOUNT: &str = "YW5uOnNlY3JldA==";

/// A workspace, and the layers that its image converts to.
fn sample() -> (Workspace, Vec<Vec<u8>>) {
    let shell = Tar::default().file("bin/busybox", fs::read("/bin/busybox").unwrap());
    let workspace = Workspace::with(&[shell, Tar::default().symlink("bin/sh", "busybox")]);
    let expected = bytes_of(&convert(&workspace.open("oci:layout:app").unwrap(), SIZE).unwrap());
    (workspace, expected)
}

fn assert_converts(image: aenv_image::Result<Image>, expected: &[Vec<u8>]) {
    let image = image.unwrap();
    assert_eq!(image.config.env.as_deref(), Some(&["GREETING=hello".to_owned()][..]));
    assert!(bytes_of(&convert(&image, SIZE).unwrap()) == expected);
}

fn failure(image: aenv_image::Result<Image>) -> String {
    image.and_then(|image| convert(&image, SIZE)).err().unwrap().to_string()
}

struct Registry {
    process: Child,
    host: String,
}

impl Registry {
    fn start(workspace: &Workspace, has_password: bool) -> Self {
        let mut config = json!({
            "version": "0.1",
            "storage": { "filesystem": { "rootdirectory": workspace.path("registry") } },
            "http": { "addr": "127.0.0.1:0" },
        });
        if has_password {
            workspace.run("htpasswd -Bbc -C 4 accounts ann secret");
            config["auth"] = json!({ "htpasswd": { "realm": "test", "path": workspace.path("accounts") } });
        }
        fs::write(workspace.path("registry.yml"), config.to_string()).unwrap();
        let mut command = Command::new("docker-registry");
        command.arg("serve").arg(workspace.path("registry.yml")).stdout(Stdio::null()).stderr(Stdio::piped());
        let mut process = command.spawn().unwrap();
        let mut log = BufReader::new(process.stderr.take().unwrap()).lines().map_while(Result::ok);
        let host = log
            .find_map(|line| Some(line.split_once("listening on ")?.1.split('"').next()?.to_owned()))
            .unwrap();
        std::thread::spawn(|| log.count());
        workspace.run(&format!("skopeo copy --dest-tls-verify=false --dest-creds ann:secret oci:layout:app docker://{host}/team/app:v1"));
        Self { process, host }
    }

    /// A server that passes requests on to the registry, and answers with what `meddle` makes of them.
    fn behind(&self, meddle: impl Fn(&str, &str, Vec<u8>) -> Vec<u8> + Send + 'static) -> String {
        let (listener, registry) = (TcpListener::bind("127.0.0.1:0").unwrap(), self.host.clone());
        let host = listener.local_addr().unwrap().to_string();
        let own = host.clone();
        std::thread::spawn(move || {
            for mut client in listener.incoming().flatten() {
                let lines =
                    BufReader::new(&client).lines().map_while(Result::ok).take_while(|line| !line.is_empty());
                let request: String = lines.map(|line| line + "\r\n").collect();
                let (mut server, mut response) = (TcpStream::connect(&registry).unwrap(), Vec::new());
                write!(server, "{request}connection: close\r\n\r\n").unwrap();
                server.read_to_end(&mut response).unwrap();
                let _ = client.write_all(&meddle(&own, &request, response));
            }
        });
        host
    }
}

impl Drop for Registry {
    fn drop(&mut self) {
        self.process.kill().and_then(|()| self.process.wait()).unwrap();
    }
}

fn settings(hosts: &[&str]) -> Registries {
    let hosts: Vec<_> = hosts.iter().map(|host| host.to_string()).collect();
    let (default, docker_config) = (Some(hosts[0].clone()), Some("{}".into()));
    Registries { default, insecure: hosts.clone(), allowed: hosts, docker_config, ..Default::default() }
}

fn answer(status: &str, header: &str, body: &str) -> Vec<u8> {
    format!(
        "HTTP/1.1 {status}\r\n{header}\r\nconnection: close\r\ncontent-length: {}\r\n\r\n{body}",
        body.len()
    )
    .into()
}

#[test]
fn every_kind_of_file_gives_the_same_disk() {
    let (workspace, expected) = sample();
    workspace.run(
        "skopeo copy oci:layout:app docker-archive:saved.tar:team/app:v1
        skopeo copy oci:layout:app oci-archive:layout.tar:app
        skopeo copy --dest-compress-format zstd oci:layout:app oci:zstd:app
        skopeo copy --dest-decompress oci:layout:app dir:unpacked
        skopeo copy --dest-oci-accept-uncompressed-layers dir:unpacked oci:plain:app
        grep -rq tar+zstd zstd; ! grep -rq tar+gzip plain",
    );
    for name in [
        "docker-archive:saved.tar",
        "docker-archive:saved.tar:team/app:v1",
        "oci-archive:layout.tar",
        "oci:zstd",
        "oci:plain",
    ] {
        assert_converts(workspace.open(name), &expected);
    }
    workspace.run("umoci config --image layout:app --tag arm --architecture arm64");
    assert!(failure(workspace.open("oci:layout")).contains("several images"));
    assert!(failure(workspace.open("oci:layout:arm")).contains("is for linux/arm64"));
    assert!(failure(workspace.open("oci:layout:other")).contains("no such image"));
}

#[test]
fn a_client_can_name_no_file_outside_the_image_directory() {
    let (outside, _) = sample();
    let (workspace, layout) = (Workspace::with(&[]), outside.path("layout"));
    workspace.run(&format!(
        "ln -s {0} link; mkdir own; cp {0}/index.json own; ln -s {0}/blobs own",
        layout.display()
    ));
    for path in [layout.to_str().unwrap(), &format!("../../../..{}", layout.display()), "link", "own"] {
        assert!(matches!(workspace.open(&format!("oci:{path}")), Err(Error::NotFound(_))), "{path}");
    }
    let unset = Image::open(&Registries::default(), &format!("oci:{}", layout.display()), None);
    assert!(failure(unset).contains("no image directory"));
}

#[test]
fn accounts_come_from_dockers_file_or_from_the_client() {
    let (workspace, expected) = sample();
    let registry = Registry::start(&workspace, true);
    let anonymous = settings(&[&registry.host]);
    assert!(failure(Image::open(&anonymous, "team/app:v1", None)).contains("needs credentials"));
    let account = Credentials { username: "ann".into(), password: "secret".into() };
    assert_converts(Image::open(&anonymous, "team/app:v1", Some(account.clone())), &expected);

    let config = json!({ "auths": { format!("http://{}/v2/", registry.host): { "auth": ACCOUNT } } });
    fs::write(workspace.path("config.json"), format!("\u{feff}{config}\r\n")).unwrap();
    let known =
        Registries { docker_config: workspace.path("config.json").to_str().map(Into::into), ..anonymous };
    assert_converts(Image::open(&known, "team/app:v1", None), &expected);
    assert!(matches!(Image::open(&known, "team/app:v2", None), Err(Error::NotFound(_))));
    assert!(failure(Image::open(&known, "localhost:1/app", None)).contains("allowed registries"));
}

#[test]
fn a_store_of_credentials_is_asked_and_asked_again_when_its_token_has_expired() {
    // The helper is found on the PATH, which only a new process can be given.
    let Some(helpers) = std::env::var_os("CREDENTIAL_HELPERS") else {
        let workspace = Workspace::with(&[]);
        let script = r#"printf '{"Username": "ann", "Secret": "%s"}' "$(cat "$0.secret")""#;
        fs::write(workspace.path("script"), format!("#!/bin/sh\ncat >\"$0.asked\"\n{script}\n")).unwrap();
        workspace.run("install script docker-credential-test");
        let (helpers, name) = (workspace.path(""), std::thread::current().name().unwrap().to_owned());
        let path = format!("{}:{}", helpers.display(), std::env::var("PATH").unwrap());
        let mut again = Command::new(std::env::current_exe().unwrap());
        again.args(["--exact", &name]).env("PATH", path).env("CREDENTIAL_HELPERS", &helpers);
        assert!(again.status().unwrap().success());
        return assert!(
            fs::read_to_string(workspace.path("docker-credential-test.asked"))
                .unwrap()
                .starts_with("127.0.0.1:")
        );
    };
    let (workspace, expected) = sample();
    let (registry, secret) =
        (Registry::start(&workspace, false), Path::new(&helpers).join("docker-credential-test.secret"));
    fs::write(&secret, "old").unwrap();
    // As ECR does. The first token, `ann:old`, is good for the manifest alone.
    let expiring = registry.behind(move |_, request, response| match request.contains("YW5uOm9sZA==") {
        true if request.contains("/manifests/") => response,
        true => {
            fs::write(&secret, "secret").unwrap();
            answer("403 Forbidden", "x: y", r#"{"errors": [{"code": "DENIED"}]}"#)
        }
        false if request.contains(ACCOUNT) => response,
        false => answer("401 No", r#"www-authenticate: Basic realm="test""#, ""),
    });
    let settings =
        Registries { docker_config: Some(r#"{"credsStore": "test"}"#.into()), ..settings(&[&expiring]) };
    assert_converts(Image::open(&settings, "team/app:v1", None), &expected);
}

#[test]
fn tokens_mirrors_and_indexes_lead_to_the_image() {
    let (workspace, expected) = sample();
    let registry = Registry::start(&workspace, false);
    let inspect = format!("skopeo inspect --tls-verify=false docker://{}/team/app:v1", registry.host);
    let digest = serde_json::from_slice::<Value>(&workspace.run(&inspect)).unwrap()["Digest"].clone();
    let entry = |digest, architecture| json!({ "digest": digest, "size": 1, "platform": { "os": "linux", "architecture": architecture } });
    let index = json!({ "manifests": [entry(json!(format!("sha256:{:064}", 0)), "arm64"), entry(digest.clone(), "amd64")] });
    let guarded = registry.behind(move |own, request, response| {
        if request.starts_with("GET /token?service=test&scope=repository%3Ateam%2Fapp%3Apull ")
            && request.contains(ACCOUNT)
        {
            answer("200 OK", "x: y", r#"{"token": "granted"}"#)
        } else if !request.contains("Bearer granted") {
            answer(
                "401 No",
                &format!(r#"www-authenticate: Bearer realm="http://{own}/token",service="test""#),
                "",
            )
        } else if request.contains("/manifests/multi ") {
            answer("200 OK", "x: y", &index.to_string())
        } else {
            response
        }
    });
    let empty = registry.behind(|_, _, _| answer("404 No", "x: y", ""));
    let mut settings = settings(&[&guarded, &empty, &registry.host]);
    assert!(matches!(Image::open(&settings, "team/app:v1", None), Err(Error::Denied(_))));
    settings.docker_config = Some(json!({ "auths": { &guarded: { "auth": ACCOUNT } } }).to_string());
    assert_converts(Image::open(&settings, "team/app:multi", None), &expected);
    assert_converts(
        Image::open(&settings, &format!("team/app@{}", digest.as_str().unwrap()), None),
        &expected,
    );

    // A mirror is asked first, and one that lacks the image is passed over.
    settings.mirrors = vec![(empty.clone(), guarded), (registry.host.clone(), empty.clone())];
    for host in [&empty, &registry.host] {
        assert_converts(Image::open(&settings, &format!("{host}/team/app:v1"), None), &expected);
    }
}

#[test]
fn a_busy_registry_is_waited_for_and_a_wrong_one_is_not_believed() {
    let (workspace, expected) = sample();
    let registry = Registry::start(&workspace, false);
    let (requests, refused_at) = (AtomicUsize::new(0), std::sync::OnceLock::new());
    let busy = registry.behind(move |_, _, mut response| match requests.fetch_add(1, Ordering::Relaxed) {
        _ if refused_at.set(Instant::now()).is_ok() => answer("429 Later", "retry-after: 1", ""),
        _ if refused_at.get().unwrap().elapsed() < Duration::from_secs(1) => {
            answer("400 Too soon", "x: y", "")
        }
        2 => answer("503 Down", "x: y", ""),
        _ => {
            response.truncate(300_000);
            response
        }
    });
    assert_converts(Image::open(&settings(&[&busy]), "team/app:v1", None), &expected);

    // A letter of the manifest, one of the configuration, and the time in a layer's gzip header.
    for (from, to) in [
        (&b"layer.v1"[..], &b"layer.v2"[..]),
        (b"hello", b"jello"),
        (b"\r\n\x1f\x8b\x08\0", b"\r\n\x1f\x8b\x08\0\x07"),
    ] {
        let lying = registry.behind(move |_, _, mut response| {
            if let Some(at) = response.windows(from.len()).position(|window| window == from) {
                response[at..][..to.len()].copy_from_slice(to);
            }
            response
        });
        let error = failure(Image::open(&settings(&[&lying]), "team/app:v1", None));
        assert!(error.contains("does not have the digest"), "{error}");
    }
}

/// A server that reads each request whole, and answers what `reply` makes of its head.
fn mock(reply: impl Fn(&str) -> Vec<u8> + Send + 'static) -> String {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let host = listener.local_addr().unwrap().to_string();
    std::thread::spawn(move || {
        for mut client in listener.incoming().flatten() {
            let mut reader = BufReader::new(&client);
            let lines = (&mut reader).lines().map_while(Result::ok).take_while(|line| !line.is_empty());
            let head: Vec<_> = lines.collect();
            let len = head.iter().find_map(|line| line.strip_prefix("content-length: ")?.parse().ok());
            std::io::copy(&mut reader.take(len.unwrap_or(0)), &mut std::io::sink()).unwrap();
            client.write_all(&reply(&head.join("\n"))).unwrap();
        }
    });
    host
}

#[test]
fn the_account_follows_redirects_within_the_registry_and_goes_nowhere_else() {
    let (seen, requests) = std::sync::mpsc::channel();
    let other = mock(move |request| {
        seen.send(request.to_owned()).unwrap();
        let own = request.lines().find_map(|line| line.strip_prefix("host: ")).unwrap();
        answer("401 No", &format!(r#"www-authenticate: Bearer realm="http://{own}/token""#), "")
    });
    let host = mock(move |request| match request.split(' ').nth(1).unwrap() {
        _ if !request.contains(ACCOUNT) => answer("401 No", "www-authenticate: Basic", ""),
        "/v2/old/manifests/latest" => answer("301 Moved", "location: ../../new/manifests/latest", ""),
        "/v2/new/manifests/latest" => {
            answer("404 No", "x: y", r#"{"errors": [{"code": "MANIFEST_UNKNOWN"}]}"#)
        }
        _ => answer("307 There", &format!("location: http://{other}/blob"), ""),
    });
    let docker_config = Some(json!({ "auths": { &host: { "auth": ACCOUNT } } }).to_string());
    let settings = Registries { docker_config, ..settings(&[&host]) };
    assert!(failure(Image::open(&settings, "old", None)).ends_with("MANIFEST_UNKNOWN"));
    assert!(matches!(Image::open(&settings, "away", None), Err(Error::Denied(_))));
    let requests: Vec<_> = requests.try_iter().collect();
    assert!(requests.len() == 1 && !requests[0].contains(ACCOUNT), "{requests:?}");
}

#[test]
fn an_upload_is_redirected_and_begun_again_when_its_session_is_lost() {
    let sessions = AtomicUsize::new(0);
    let host = mock(move |request| match request.split(['?', ' ']).take(2).collect::<Vec<_>>()[..] {
        ["HEAD", _] => answer("404 No", "x: y", ""),
        ["POST", "/v2/app/blobs/uploads/"] => answer("307 There", "location: /store/", ""),
        ["POST", _] => {
            answer("202 Go on", &format!("location: {}?a=b", sessions.fetch_add(1, Ordering::Relaxed)), "")
        }
        ["PUT", "/store/1" | "/v2/app/manifests/latest"] => answer("201 Made", "x: y", ""),
        _ => answer("404 No", "x: y", r#"{"errors": [{"code": "BLOB_UPLOAD_UNKNOWN"}]}"#),
    });
    aenv_image::push(&settings(&[&host]), "app", None, (&[], &Default::default()), &std::env::temp_dir())
        .unwrap();
}

#[test]
fn a_pushed_disk_is_read_back_by_ranges() {
    struct Ranges(RemoteBlob, u64);
    impl aenv_overlaybd::Source for Ranges {
        fn size(&self) -> Result<u64, aenv_overlaybd::Error> {
            Ok(self.1)
        }

        fn read_into(&self, buffer: &mut [u8], offset: u64) -> Result<(), aenv_overlaybd::Error> {
            buffer.copy_from_slice(&self.0.fetch(offset..offset + buffer.len() as u64).unwrap());
            Ok(())
        }
    }
    let (workspace, expected) = sample();
    let registry = Registry::start(&workspace, true);
    let docker_config = Some(json!({ "auths": { &registry.host: { "auth": ACCOUNT } } }).to_string());
    let settings = Registries { docker_config, ..settings(&[&registry.host]) };
    let image = workspace.open("oci:layout").unwrap();
    let disk = convert(&image, SIZE).unwrap();
    let name = aenv_image::push(&settings, "team/disk:v1", None, (&disk, &image.config), workspace.0.path())
        .unwrap();
    workspace.run(&format!(
        "skopeo copy --src-tls-verify=false --src-creds ann:secret docker://{}/team/disk:v1 dir:copy",
        registry.host
    ));

    let pushed = Image::open(&settings, &name, None).unwrap();
    assert!(pushed.is_overlaybd && pushed.config.env == image.config.env);
    let open = |layer: &aenv_image::Layer| {
        let (origin, size) = layer.origin().unwrap();
        Layer::open(Ranges(RemoteBlob::open(&settings, &origin, &layer.id()).unwrap(), size)).unwrap()
    };
    assert!(bytes_of(&pushed.layers.iter().map(open).collect::<Vec<_>>()) == expected);
}
