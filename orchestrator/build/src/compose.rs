//! A Compose project as a template.
//!
//! Docker and Compose themselves run in the guest, so aenv reads no YAML. This module plans the disk that
//! has them; `run/compose.rs` adds the project, and `resources/recipes/compose` has the guest's side.

mod model;

use std::collections::BTreeMap;

use aenv_types::{Startup, check_variables};

pub(crate) use self::model::{Model, Recipe, Work};
use crate::plan::Project;
use crate::{Dockerfile, Plan, Result, invalid};

/// The script that does the guest's part.
pub(crate) const PROGRAM: &str = "/usr/local/bin/aenv-compose";
const ENGINE: &str = concat!(
    include_str!("../../../resources/recipes/compose/Dockerfile"),
    "COPY --chmod=755 <<'END' /usr/local/bin/aenv-compose\n",
    include_str!("../../../resources/recipes/compose/aenv-compose"),
    "END\nCOPY <<'END' /usr/local/bin/aenv-compose.jq\n",
    include_str!("../../../resources/recipes/compose/aenv-compose.jq"),
    "END\n",
);
const MAX_FILES: usize = 64;

/// A Compose project, with the choices that go with it.
#[derive(Default)]
pub struct Compose {
    /// The hash of the upload that holds the project's directory.
    pub context: String,
    /// That directory's name. Compose names a project after the directory of its first file.
    pub directory: String,
    /// The Compose files, as paths in the upload. Later ones override earlier ones.
    pub files: Vec<String>,
    /// What Compose would find in the shell's environment.
    pub variables: BTreeMap<String, String>,
    /// Values for the ARGs of every service's Dockerfile.
    pub arguments: BTreeMap<String, String>,
    /// The image to put Docker on, in place of Debian's.
    pub image: Option<String>,
}

/// Whether it can be one part of a path in `COMPOSE_FILE`, which a colon would end.
fn is_name(name: &str) -> bool {
    !["", ".", ".."].contains(&name) && !name.contains(['/', ':', '\0'])
}

impl Compose {
    /// What it says to do.
    pub fn plan(self) -> Result<Plan> {
        if !(1..=MAX_FILES).contains(&self.files.len()) {
            return Err(invalid(format!("a Compose project has from 1 to {MAX_FILES} files")));
        }
        if !is_name(&self.directory) {
            return Err(invalid(format!(
                "{:.200?} cannot name a Compose project's directory",
                self.directory
            )));
        }
        let root = format!("/project/{}", self.directory);
        let in_guest = |file: &String| match file.trim_start_matches("./") {
            file if file.split('/').all(is_name) => Ok(format!("{root}/{file}")),
            _ => {
                Err(invalid(format!("{file:.200?} is not a path in the project's directory, or has a colon")))
            }
        };
        let files = self.files.iter().map(in_guest).collect::<Result<Vec<_>>>()?;
        let workdir = files[0].rsplit_once('/').map_or(&*root, |(directory, _)| directory).to_owned();
        let mut variables = self.variables;
        variables.insert("COMPOSE_FILE".into(), files.join(":"));
        check_variables(&variables).and(check_variables(&self.arguments)).map_err(invalid)?;

        let text = "FROM scratch\nCOPY --chown=user . ./".into();
        let copying = Dockerfile { text, context: Some(self.context), ..Default::default() }.plan()?;
        let copy = copying.stages.into_iter().flat_map(|stage| stage.steps).collect();
        let mut plan = Dockerfile { text: ENGINE.into(), image: self.image, ..Default::default() }.plan()?;
        plan.compose = Some(Project { root, workdir, variables, arguments: self.arguments, copy });
        Ok(plan)
    }
}

/// The services come up first, and then the client's own commands run.
pub(crate) fn after_services(own: Startup) -> Startup {
    let around = |verb: &str, own: Option<Vec<String>>| {
        Some([PROGRAM.into(), verb.into()].into_iter().chain(own.into_iter().flatten()).collect())
    };
    Startup { command: around("up", own.command), ready_command: around("ready", own.ready_command), ..own }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn project(directory: &str, files: &[&str]) -> Result<Project> {
        let (directory, files) = (directory.into(), files.iter().map(|file| file.to_string()).collect());
        Ok(Compose { directory, files, ..Default::default() }.plan()?.compose.unwrap())
    }

    #[test]
    fn the_first_file_chooses_the_directory() {
        let project = project("my $app", &["./docker/a.yml", "b.yml"]).unwrap();
        assert_eq!(project.workdir, "/project/my $app/docker");
        assert_eq!(project.variables["COMPOSE_FILE"], "/project/my $app/docker/a.yml:/project/my $app/b.yml");
    }

    #[test]
    fn files_outside_the_upload_are_refused() {
        for files in [&[][..], &["../a.yml"], &["/a.yml"], &["a:b.yml"], &[""]] {
            assert!(project("app", files).is_err(), "{files:?}");
        }
        assert!(project("..", &["a.yml"]).is_err());
    }
}
