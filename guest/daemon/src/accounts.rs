//! Users and groups, read from `/etc/passwd` and `/etc/group` at each use.
//!
//! glibc's own look-ups would load the image's NSS libraries into a process that runs on another libc.

use std::path::{Component, Path, PathBuf};

const DEFAULT_SHELL: &str = "/bin/sh";

/// Who a request acts as.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Account {
    pub name: String,
    pub uid: u32,
    pub gid: u32,
    pub groups: Vec<u32>,
    pub home: PathBuf,
    pub shell: String,
}

impl Account {
    /// The absolute path that `path` means to this account: `~` and relative paths start at its home.
    pub fn resolve(&self, path: &str) -> PathBuf {
        let path = Path::new(path);
        let mut resolved = PathBuf::from("/");
        for component in self.home.join(path.strip_prefix("~").unwrap_or(path)).components() {
            match component {
                Component::Normal(name) => resolved.push(name),
                Component::ParentDir => drop(resolved.pop()),
                Component::RootDir | Component::CurDir | Component::Prefix(_) => {}
            }
        }
        resolved
    }
}

pub struct Accounts {
    passwd: String,
    group: String,
}

/// A line of either file: both have a name first and an ID third.
struct Record<'a> {
    name: &'a str,
    id: u32,
    rest: std::str::Split<'a, char>,
}

fn records(file: &str) -> impl Iterator<Item = Record<'_>> {
    file.lines().filter_map(|line| {
        let mut fields = line.trim().split(':');
        Some(Record { name: fields.next()?, id: fields.nth(1)?.parse().ok()?, rest: fields })
    })
}

/// To the kernel, the largest ID means "leave it as it is", which would leave a command as root.
fn numeric_id(text: &str) -> Option<u32> {
    text.parse().ok().filter(|id| *id != u32::MAX)
}

impl Accounts {
    /// An image may lack either file.
    pub fn load() -> Self {
        let read = |path| String::from_utf8_lossy(&std::fs::read(path).unwrap_or_default()).into_owned();
        Self { passwd: read("/etc/passwd"), group: read("/etc/group") }
    }

    /// Finds `user` or `user:group`, each a name or a number, as Docker's USER does.
    pub fn find(&self, specification: &str) -> Option<Account> {
        let Some((user, group)) = specification.split_once(':') else { return self.user(specification) };
        let named = records(&self.group).find(|record| record.name == group).map(|record| record.id);
        let gid = named.or_else(|| numeric_id(group))?;
        Some(Account { gid, groups: vec![gid], ..self.user(user)? })
    }

    fn user(&self, user: &str) -> Option<Account> {
        let uid = if user == "root" { Some(0) } else { numeric_id(user) };
        let named = records(&self.passwd).find(|record| record.name == user);
        let Some(mut record) = named.or_else(|| records(&self.passwd).find(|record| Some(record.id) == uid))
        else {
            let (name, home) = if uid == Some(0) { ("root", "/root") } else { (user, "/") };
            return Some(Account {
                name: name.into(),
                uid: uid?,
                gid: 0,
                groups: vec![0],
                home: home.into(),
                shell: DEFAULT_SHELL.into(),
            });
        };
        let gid = numeric_id(record.rest.next()?)?;
        let home = record.rest.nth(1).filter(|home| !home.is_empty()).unwrap_or("/");
        let shell = record.rest.next().filter(|shell| !shell.is_empty()).unwrap_or(DEFAULT_SHELL).into();
        let memberships = records(&self.group).filter_map(|mut group| {
            let is_member = group.rest.next()?.split(',').any(|member| member == record.name);
            (is_member && group.id != gid).then_some(group.id)
        });
        let groups = [gid].into_iter().chain(memberships).collect();
        Some(Account { name: record.name.into(), uid: record.id, gid, groups, home: home.into(), shell })
    }

    pub fn user_name(&self, uid: u32) -> String {
        name_of(&self.passwd, uid)
    }

    pub fn group_name(&self, gid: u32) -> String {
        name_of(&self.group, gid)
    }
}

fn name_of(file: &str, id: u32) -> String {
    records(file).find(|record| record.id == id).map_or_else(|| id.to_string(), |record| record.name.into())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn accounts() -> Accounts {
        Accounts {
            passwd: "# a comment\r\nuser:x:1000:1001:Some One:/home/user:/bin/bash\r\nbroken\n".into(),
            group: "sudo:x:27:other,user\r\nuser:x:1001:\nstaff:x:50:username\n".into(),
        }
    }

    #[test]
    fn a_name_and_its_number_are_one_account() {
        let user = accounts().find("user").unwrap();
        assert_eq!((user.uid, user.gid, &user.groups[..]), (1000, 1001, &[1001, 27][..]));
        assert_eq!(user.shell, "/bin/bash");
        assert_eq!(accounts().find("1000"), Some(user));
    }

    #[test]
    fn root_and_bare_numbers_need_no_record() {
        assert_eq!(accounts().find("root").unwrap().home, Path::new("/root"));
        assert_eq!(accounts().find("4242").unwrap().uid, 4242);
        assert_eq!(accounts().find("user:staff").unwrap().groups, [50]);
        for unknown in ["nobody", "", "-1", "4294967295", "user:wheel"] {
            assert_eq!(accounts().find(unknown), None, "{unknown}");
        }
    }

    #[test]
    fn paths_start_at_home() {
        let user = accounts().find("user").unwrap();
        for (given, meant) in [
            ("a/b", "/home/user/a/b"),
            ("~", "/home/user"),
            ("~/a/", "/home/user/a"),
            ("~a", "/home/user/~a"),
            ("./../x", "/home/x"),
            ("/../../etc//hosts", "/etc/hosts"),
        ] {
            assert_eq!(user.resolve(given).to_str(), Some(meant));
        }
    }
}
