//! Pulling, building and committing an image. Each is a build of a template on the node.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt::Write;
use std::fs::File;
use std::io::{Read, Seek};
use std::path::{Component, Path};
use std::rc::{Rc, Weak};
use std::time::SystemTime;

use anyhow::Result;
use base64::prelude::{BASE64_URL_SAFE_NO_PAD, Engine as _};
use serde_json::{Value, json};

use super::Engine;
use super::archive::spool;
use super::images::{Image, full_name, snapshot_of, template_of};
use super::spec::Config;
use super::wire::{self, Query, Request, Response, invalid, unsupported};
use crate::client::{Api, Snapshot, segment};
use crate::commands::context::decode_text;
use crate::commands::follow::BuildId;
use crate::commands::template::upload;

const MAX_DOCKERFILE_BYTES: u64 = 1 << 20;

/// Cancels a build that nobody waits for, and removes what it may have made.
struct Unwanted(Api, Option<BuildId>);

impl Drop for Unwanted {
    fn drop(&mut self) {
        if let (api, Some(build)) = (self.0.clone(), self.1.take()) {
            tokio::spawn(async move {
                // Either fails only if there is nothing to undo, or no node to tell.
                let _ = build.cancel(&api).await;
                let _ = api.delete(&format!("/templates/{}", segment(&build.template))).await;
            });
        }
    }
}

impl Engine {
    /// Builds the template of the image `id`, which has no name as yet.
    async fn make_image(&self, id: String, mut plan: Value, log: impl FnMut(&str)) -> Result<Image> {
        let (api, name) = (&self.api, template_of(&id));
        (plan["startsCmd"], plan["init"]) = (false.into(), "none".into());
        let request =
            json!({ "name": name, "cpuCount": self.settings.cpu, "memoryMB": self.settings.memory });
        let build = BuildId::register(api, &request).await?;
        let mut unwanted = Unwanted(api.clone(), Some(build.clone()));
        build.start(api, &plan).await?;
        build.follow_with(api, log).await?;
        let mut template: Value = api.get(&format!("/v2/templates/{}", segment(&name)), &[]).await?;
        let Snapshot { own_bytes, shared_bytes, .. } = api.snapshot(&name).await?;
        let config = serde_json::from_value(template["imageConfig"].take())?;
        unwanted.1 = None;
        let (names, created, bytes) = (BTreeSet::new(), SystemTime::now(), own_bytes + shared_bytes);
        Ok(Image { id, names, created, bytes, config, is_pulled: false })
    }

    /// The images here that a Dockerfile may mean by a name, as the node's `buildContexts`.
    fn local_bases(&self, texts: &[&str]) -> Value {
        let is_in_name = |character: char| character.is_ascii_alphanumeric() || "._-/:@".contains(character);
        let words =
            BTreeSet::from_iter(texts.iter().flat_map(|text| text.split(|character| !is_in_name(character))));
        let named = self.images.all().into_iter().flat_map(|image| {
            let has_id =
                |word: &&&str| word.len() >= 12 && image.id.starts_with(word.trim_start_matches("sha256:"));
            let ids = Vec::from_iter(words.iter().filter(has_id).map(ToString::to_string));
            // A name may be put together from ARGs, so a part of it is enough.
            let source = json!({ "image": format!("template://{}", template_of(&image.id)) });
            let may_be_named = |name: &String| {
                let last = name
                    .rsplit('/')
                    .next()
                    .and_then(|last| last.split([':', '@']).next())
                    .unwrap_or_default();
                texts.iter().any(|text| text.contains(last))
            };
            image.names.into_iter().filter(may_be_named).chain(ids).map(move |name| (name, source.clone()))
        });
        Value::Object(named.collect())
    }
}

/// The account that a client offers for a registry.
fn account(request: &Request) -> Option<Value> {
    let header = request.headers().get("x-registry-auth")?.to_str().ok()?;
    let account: Value =
        serde_json::from_slice(&BASE64_URL_SAFE_NO_PAD.decode(header.trim_end_matches('=')).ok()?).ok()?;
    let field = |names: [&str; 2]| {
        names.iter().find_map(|name| account[name].as_str()).filter(|text| !text.is_empty())
    };
    let (username, password) = (field(["username", "Username"])?, field(["password", "Password"])?);
    Some(json!({ "type": "registry", "username": username, "password": password }))
}

pub fn pull(engine: Rc<Engine>, request: &Request, query: &Query) -> Result<Response> {
    query.refuse(&["fromSrc"]).and(query.check_platform())?;
    let name = full_name(query.require("fromImage")?, query.get("tag"))?;
    let plan =
        json!({ "dockerfile": "FROM scratch", "fromImage": name, "fromImageRegistry": account(request) });
    let mut pulls = engine.pulls.borrow_mut();
    pulls.retain(|_, turn| turn.strong_count() > 0);
    let turn = pulls.get(&name).and_then(Weak::upgrade).unwrap_or_default();
    pulls.insert(name.clone(), Rc::downgrade(&turn));
    drop(pulls);
    Ok(wire::json_lines(|lines| async move {
        // Those who ask at once share one pull.
        let mut pulled = turn.lock().await;
        if pulled.is_none() {
            let image =
                engine.make_image(wire::new_id(), plan, |line| lines.send(json!({ "status": line }))).await?;
            *pulled = Some(image.id.clone());
            let replaced =
                engine.images.add(Image { names: [name.clone()].into(), is_pulled: true, ..image })?;
            for older in replaced.iter().filter(|older| older.is_pulled) {
                engine.delete_image(&older.id).await?;
            }
        }
        lines.send(json!({ "status": format!("Status: Downloaded newer image for {name}") }));
        Ok(())
    }))
}

fn read_dockerfile(mut context: &File, name: &str) -> Result<String> {
    let plain = |path: &Path| {
        Vec::from_iter(
            path.components()
                .filter(|part| matches!(part, Component::Normal(_)))
                .map(|part| part.as_os_str().to_owned()),
        )
    };
    let unreadable = |error| invalid(format!("cannot read the build's context: {error}"));
    context.rewind()?;
    for entry in tar::Archive::new(context).entries_with_seek().map_err(unreadable)? {
        let entry = entry.map_err(unreadable)?;
        if plain(&entry.path()?) == plain(Path::new(name)) {
            if entry.size() > MAX_DOCKERFILE_BYTES || !entry.header().entry_type().is_file() {
                return Err(invalid(format!(
                    "{name} must be a regular file of up to {} MiB",
                    MAX_DOCKERFILE_BYTES >> 20
                )));
            }
            let mut bytes = Vec::new();
            { entry }.read_to_end(&mut bytes)?;
            return decode_text(&bytes, Path::new(name));
        }
    }
    Err(invalid(format!("Cannot locate specified Dockerfile: {name}")))
}

/// Adds an instruction such as `ENV` for each pair. The values go through ARGs, so that they stay text.
fn add_pairs(plan: &mut Value, instruction: &str, pairs: BTreeMap<String, String>) -> Result<()> {
    let mut lines = String::new();
    for (number, (name, value)) in pairs.into_iter().enumerate() {
        if name.contains(|character: char| character.is_control() || "\"\\$=`".contains(character)) {
            return Err(unsupported(format!("the name {name:?} in {instruction}")));
        }
        let argument = format!("aenv_{instruction}_{number}");
        write!(lines, "\nARG {argument}\n{instruction} \"{name}\"=\"${argument}\"")?;
        plan["buildArgs"][argument] = value.into();
    }
    plan["dockerfile"] = format!("{}\n{lines}", plan["dockerfile"].as_str().unwrap_or_default()).into();
    Ok(())
}

pub async fn build(engine: Rc<Engine>, request: Request, query: &Query) -> Result<Response> {
    // A client that is cut off while it sends never sees the answer.
    let context = spool(request.into_body()).await?;
    query.refuse(&["remote", "extrahosts", "outputs", "squash"]).and(query.check_platform())?;
    if query.get("version") == Some("2") {
        return Err(unsupported("BuildKit; set DOCKER_BUILDKIT=0"));
    }
    if let Some(network) = query.get("networkmode").filter(|network| !["default", "bridge"].contains(network))
    {
        return Err(unsupported(format!("the network {network} in a build")));
    }
    let names = query.all("t").map(|name| full_name(name, None)).collect::<Result<_>>()?;
    let dockerfile = read_dockerfile(&context, query.get("dockerfile").unwrap_or("Dockerfile"))?;
    let arguments = query.parse::<BTreeMap<String, Option<String>>>("buildargs")?.into_iter().flatten();
    let arguments = BTreeMap::from_iter(arguments.filter_map(|(name, value)| Some((name, value?))));
    let texts = Vec::from_iter(arguments.values().map(String::as_str).chain([&*dockerfile]));
    let mut plan = json!({
        "dockerfile": dockerfile, "buildArgs": arguments, "target": query.get("target"), "force": query.flag("nocache"),
        "buildContexts": engine.local_bases(&texts),
    });
    let labels: BTreeMap<_, _> = query.parse("labels")?.unwrap_or_default();
    if !labels.is_empty() && query.get("target").is_some() {
        return Err(unsupported("labels together with a target"));
    }
    add_pairs(&mut plan, "LABEL", labels)?;
    let is_quiet = query.flag("q");
    Ok(wire::json_lines(|lines| async move {
        let say = |line: &str| lines.send(json!({ "stream": format!("{line}\n") }));
        plan["contextHash"] = upload(&engine.api, context).await?.into();
        let log = |line: &str| {
            if !is_quiet {
                say(line);
            }
        };
        let image = Image { names, ..engine.make_image(wire::new_id(), plan, log).await? };
        engine.images.add(image.clone())?;
        lines.send(json!({ "aux": { "ID": format!("sha256:{}", image.id) } }));
        if is_quiet {
            say(&format!("sha256:{}", image.id));
        } else {
            say(&format!("Successfully built {:.12}", image.id));
            image.names.iter().for_each(|name| say(&format!("Successfully tagged {name}")));
        }
        Ok(())
    }))
}

/// Takes a snapshot of the container's disk, and builds the image on that.
pub async fn commit(engine: &Engine, mut request: Request, query: &Query) -> Result<Response> {
    let (container, id) = (engine.container(query.require("container")?)?, wire::new_id());
    let asked: Config = wire::read_json(&mut request).await?;
    asked.refuse_others(&[])?;
    let config = asked.over(&container.record.config);
    let name = query.get("repo").map(|repository| full_name(repository, query.get("tag"))).transpose()?;

    let (snapshot, list) =
        (snapshot_of(&id), |words: &Option<Vec<String>>| json!(words.as_deref().unwrap_or_default()));
    let mut text = format!(
        "FROM template://{snapshot}\nENTRYPOINT {}\nCMD {}\n",
        list(&config.entrypoint),
        list(&config.cmd)
    );
    let mut arguments = BTreeMap::new();
    let ports = Vec::from_iter(config.exposed_ports.keys().map(String::as_str)).join(" ");
    for (instruction, value) in [
        ("WORKDIR", &config.working_dir),
        ("USER", &config.user),
        ("STOPSIGNAL", &config.stop_signal),
        ("EXPOSE", &ports),
    ] {
        if !value.is_empty() {
            writeln!(text, "ARG aenv_{instruction}\n{instruction} $aenv_{instruction}")?;
            arguments.insert(format!("aenv_{instruction}"), value);
        }
    }
    let mut plan = json!({ "dockerfile": text, "buildArgs": arguments });
    add_pairs(&mut plan, "ENV", config.variables())?;
    add_pairs(&mut plan, "LABEL", config.labels)?;
    let changes = Vec::from_iter(query.all("changes")).join("\n");
    plan["dockerfile"] = format!("{}\n{changes}", plan["dockerfile"].as_str().unwrap_or_default()).into();

    let route = container.sandbox().path("/snapshots");
    engine.api.act(&route, &json!({ "name": snapshot, "memory": false })).await?;
    match engine.make_image(id.clone(), plan, |_| ()).await {
        Ok(image) => engine.images.add(Image { names: name.into_iter().collect(), ..image })?,
        Err(error) => return engine.delete_image(&id).await.and(Err(error)),
    };
    Ok(wire::created(&json!({ "Id": format!("sha256:{id}") })))
}
