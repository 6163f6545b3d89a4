//! The value of `--chmod`: an octal mode, or changes as `chmod` takes them.

const EXECUTE: u32 = 0o111;
/// Far more than there are bits to change. Each is applied to every file.
const MAX_BYTES: usize = 256;

#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Mode {
    Octal(u32),
    Symbolic(Vec<Change>),
}

/// Such as `go-w`.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Change {
    /// The bits that it may touch.
    whose: u32,
    operator: char,
    permissions: String,
}

impl Mode {
    pub fn parse(text: &str) -> Result<Mode, String> {
        let mode = match u32::from_str_radix(text, 8) {
            Ok(mode) => (mode <= 0o7777).then_some(Mode::Octal(mode)),
            Err(_) if text.len() > MAX_BYTES => None,
            Err(_) => text
                .split(',')
                .map(changes)
                .collect::<Option<Vec<_>>>()
                .map(|all| Mode::Symbolic(all.concat())),
        };
        mode.ok_or_else(|| format!("{text:.200?} is not a mode such as 755 or u=rwX,go=rX"))
    }

    /// What becomes of a file's or a directory's mode.
    pub fn applied(&self, original: u32, is_directory: bool) -> u32 {
        let changes = match self {
            Mode::Octal(mode) => return *mode,
            Mode::Symbolic(changes) => changes,
        };
        changes.iter().fold(original, |mode, Change { whose, operator, permissions }| {
            let bits = permissions.chars().map(|permission| match permission {
                'r' => 0o444,
                'w' => 0o222,
                'x' => EXECUTE,
                'X' if is_directory || original & EXECUTE != 0 => EXECUTE,
                's' => 0o6000,
                't' => 0o1000,
                'u' => (mode >> 6 & 7) * EXECUTE,
                'g' => (mode >> 3 & 7) * EXECUTE,
                'o' => (mode & 7) * EXECUTE,
                _ => 0,
            });
            let bits = bits.fold(0, |all, bits| all | bits) & whose;
            match operator {
                '+' => mode | bits,
                '-' => mode & !bits,
                _ => mode & !whose | bits,
            }
        })
    }
}

/// One clause may have several, as `u+r-w` does.
fn changes(clause: &str) -> Option<Vec<Change>> {
    const OPERATORS: [char; 3] = ['+', '-', '='];
    let (who, actions) = clause.split_at(clause.find(OPERATORS)?);
    let bits = |who| Some([0o4700, 0o2070, 0o1007, 0o7777]["ugoa".find(who)?]);
    let whose =
        who.chars().try_fold(if who.is_empty() { 0o7777 } else { 0 }, |all, who| Some(all | bits(who)?))?;
    let operators = actions.chars().filter(|c| OPERATORS.contains(c));
    let change = |(operator, permissions): (char, &str)| {
        let is_known = permissions.chars().all(|c| "rwxXstugo".contains(c));
        is_known.then(|| Change { whose, operator, permissions: permissions.into() })
    };
    operators.zip(actions.split(OPERATORS).skip(1)).map(change).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn modes_change_as_with_chmod() {
        for (text, original, is_directory, expected) in [
            ("0640", 0o755, false, 0o640),
            ("+x", 0o644, false, 0o755),
            ("u=rwX,go=rX", 0o600, false, 0o644),
            ("u=rwX,go=rX", 0o700, false, 0o755),
            ("u=rwX,go=rX", 0o600, true, 0o755),
            ("g=u,o=", 0o745, false, 0o770),
            ("u+s-w,+t", 0o755, true, 0o5555),
        ] {
            assert_eq!(Mode::parse(text).unwrap().applied(original, is_directory), expected, "{text}");
        }
        assert!(
            ["", "10000", "89", "rwx", "z+x", "u+q", "u+x,"].iter().all(|text| Mode::parse(text).is_err())
        );
    }
}
