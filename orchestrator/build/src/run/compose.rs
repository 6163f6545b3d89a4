//! Putting a Compose project on a disk that has Docker.
//!
//! The node pulls the images, so its registries' settings apply and no account enters a guest. The images
//! go on the disk below the project's files: a changed file, or another project, finds them cached.

use std::collections::{BTreeMap, BTreeSet};
use std::io;

use aenv_common::describe;
use aenv_image::{Hasher, Image, Layer};
use aenv_sandbox::{BuildVm, Level};
use futures_util::TryStreamExt;
use http_body_util::{BodyExt, Full, Limited, StreamBody};
use hyper::body::{Bytes, Frame};
use serde_json::json;
use tokio_util::io::{ReaderStream, SyncIoBridge};

use super::{Run, call, target};
use crate::build::Failure;
use crate::compose::{Model, PROGRAM, Recipe, Work};
use crate::plan::Project;
use crate::{Result, invalid};

const MODEL_PATH: &str = "/dev/shm/compose.json";
/// Where an image lies in the guest until Docker has loaded it.
const IMAGE_DIRECTORY: &str = "/var/tmp/aenv-image";
const MAX_MODEL_BYTES: usize = 8 << 20;
const MAX_DOCKERFILE_BYTES: usize = 1 << 20;

async fn read(vm: &BuildVm, path: &str, max_bytes: usize) -> Result<Bytes> {
    let body = call(vm, "GET", &target("/files", &[("path", path), ("username", "root")])).await?;
    let whole = Limited::new(body, max_bytes).collect().await;
    Ok(whole.map_err(|error| invalid(format!("cannot read {path:.200}: {}", describe(&*error))))?.to_bytes())
}

fn image_file(name: &str) -> String {
    target("/files", &[("path", &format!("{IMAGE_DIRECTORY}/{name}")), ("username", "root")])
}

impl Run<'_> {
    pub(super) async fn compose(&mut self, project: &Project) -> Result<(), Failure> {
        let build = self.build;
        let begin = |place: String| {
            build.log(Level::Info, &place);
            move |error| Failure::new("compose", &place, &error)
        };
        let (engine, failed) = (self.state.clone(), begin("reading the Compose project".into()));
        let work = self.read_project(project).await.map_err(failed)?;
        (self.state, self.vm) = (engine, None);

        // Every name is looked up before any image is fetched, so a wrong one fails at once.
        let mut images = Vec::new();
        for (name, service) in &work.pulls {
            let failed = begin(format!("service {service}: finding {name}"));
            images.push(self.find_image(name).await.map_err(failed)?);
        }
        let mut loaded = BTreeSet::new();
        for ((name, service), image) in work.pulls.iter().zip(images) {
            let failed = begin(format!("service {service}: pulling {name}"));
            self.load_image(name, image, &mut loaded).await.map_err(failed)?;
        }
        let failed = begin(format!("copying the project to {}", project.root));
        self.copy_project(project).await.map_err(failed)?;
        for service in &work.builds {
            let failed = begin(format!("service {service}: building its image"));
            self.build_service(service, project).await.map_err(failed)?;
        }
        Ok(())
    }

    async fn run_program(&self, vm: &BuildVm, what: &str, arguments: &[&str]) -> Result<()> {
        let argv: Vec<_> = [PROGRAM].iter().chain(arguments).map(|word| word.to_string()).collect();
        let outcome = vm.run(&argv, &self.state.setup, &|line| self.build.output(line)).await;
        outcome.map_err(|error| invalid(format!("{what} failed: {error}")))
    }

    /// From here on, commands run as they do in the template's sandboxes.
    async fn copy_project(&mut self, project: &Project) -> Result<()> {
        self.state.setup.default_workdir = Some(project.root.clone());
        for step in &project.copy {
            self.step(step).await?;
        }
        let setup = &mut self.state.setup;
        (setup.default_user, setup.default_workdir) = (Some("user".into()), Some(project.workdir.clone()));
        setup.env.extend(project.variables.clone());
        Ok(())
    }

    async fn read_project(&mut self, project: &Project) -> Result<Work> {
        self.copy_project(project).await?;
        let vm = self.take_bench().await?;
        self.run_program(&vm, "docker compose config", &["describe", MODEL_PATH]).await?;
        let model = Model::parse(&read(&vm, MODEL_PATH, MAX_MODEL_BYTES).await?, project)?;
        let mut dockerfiles = BTreeMap::new();
        for (service, recipe) in model.recipes(project) {
            let text = match recipe {
                Recipe::Text(text) => text,
                Recipe::Path(path) => {
                    let missing =
                        |error| invalid(format!("the Dockerfile of service {service:.200}: {error}"));
                    let text = read(&vm, &path, MAX_DOCKERFILE_BYTES).await.map_err(missing)?;
                    String::from_utf8_lossy(&text).into_owned()
                }
            };
            dockerfiles.insert(service.clone(), text);
        }
        model.work(&dockerfiles, project)
    }

    async fn find_image(&self, name: &str) -> Result<Image> {
        let (registries, name) = (self.builder.0.config.registries.clone(), name.to_owned());
        let image = self.builder.0.calling.run(move || Image::open(&registries, &name, None)).await?;
        if image.is_overlaybd {
            return Err(invalid("it is an OverlayBD image, which Docker cannot run"));
        }
        Ok(image)
    }

    /// Lays the image out as `docker save` does. `loaded` names the stacks of layers that Docker has already:
    /// it does not look for their files.
    async fn load_image(&mut self, name: &str, image: Image, loaded: &mut BTreeSet<String>) -> Result<()> {
        let (mut stack, mut missing) = (Hasher::default(), Vec::new());
        let files: Vec<_> = (0..image.layers.len()).map(|place| format!("layer-{place}")).collect();
        for (layer, file) in image.layers.into_iter().zip(&files) {
            if loaded.insert(stack.add(layer.id()).hex()) {
                missing.push((layer, file));
            }
        }
        let mut digest = Hasher::default();
        io::Write::write_all(&mut digest, &image.document)?;
        let id = format!("sha256:{}", digest.hex());
        let key = self.state.hasher().add("docker load").add(name).add(&id).hex();
        let Some(due) = self.due(key).await? else { return Ok(()) };

        for (layer, file) in missing {
            self.build.output(&format!("layer {}", layer.id()));
            self.send_layer(&due.vm, layer, &image_file(file)).await?;
        }
        let manifest = json!([{ "Config": "config.json", "Layers": files }]).to_string().into_bytes();
        for (file, contents) in [("config.json", image.document), ("manifest.json", manifest)] {
            drop(due.vm.call("POST", &image_file(file), Full::from(contents)).await.map_err(invalid)?);
        }
        self.run_program(&due.vm, "docker load", &["load", IMAGE_DIRECTORY, name, &id]).await?;
        self.done(due).await
    }

    /// It stays compressed. The node checks its digest as it passes, and Docker that of its contents.
    async fn send_layer(&self, vm: &BuildVm, layer: Layer, target: &str) -> Result<()> {
        let config = &self.builder.0.config;
        let (layer, max_bytes) = (layer.within(config.timeout), config.max_disk_bytes);
        let (near, far) = tokio::io::duplex(256 << 10);
        let mut writer = io::BufWriter::with_capacity(128 << 10, SyncIoBridge::new(near));
        let body = StreamBody::new(ReaderStream::with_capacity(far, 128 << 10).map_ok(Frame::data));
        let fetch = self.builder.0.calling.run(move || {
            let copied = io::copy(&mut layer.open(max_bytes)?, &mut writer);
            match copied.and_then(|_| io::Write::flush(&mut writer)) {
                // The guest has refused the rest, and says why.
                Err(error) if error.kind() == io::ErrorKind::BrokenPipe => Ok(()),
                outcome => Ok::<_, crate::Error>(outcome?),
            }
        });
        let (answer, fetched) = tokio::join!(vm.call("POST", target, body), fetch);
        fetched.and(answer.map(drop).map_err(invalid))
    }

    async fn build_service(&mut self, service: &str, project: &Project) -> Result<()> {
        // The node has pulled what the Dockerfile names, and the guest may have no right to.
        let pulled = json!({ "services": { service: { "build": { "pull": false } } } }).to_string();
        let options = project.arguments.iter().map(|(name, value)| format!("--build-arg={name}={value}"));
        let options: Vec<_> = options.collect();
        let mut arguments = vec!["build", &pulled];
        arguments.extend(options.iter().map(String::as_str).chain(["--", service]));
        let given = json!([arguments, self.state.setup.env, self.state.setup.default_workdir]);
        let Some(due) = self.due(self.state.hasher().add(given.to_string()).hex()).await? else {
            return Ok(());
        };
        self.run_program(&due.vm, "docker compose build", &arguments).await?;
        self.done(due).await
    }
}
