//! What uploads and downloads share.

use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};

/// The name under which `path` is copied into a directory. With none, as for `dir/.`, its contents are.
pub fn copied_name(path: &str) -> Option<&str> {
    path.trim_end_matches('/').rsplit('/').next().filter(|name| !["", ".", "..", "~"].contains(name))
}

/// It is drawn only on a terminal.
pub fn progress(total_bytes: Option<u64>) -> ProgressBar {
    let (bar, template) = match total_bytes {
        Some(total) => {
            (ProgressBar::new(total), "{wide_bar} {bytes} of {total_bytes}, {bytes_per_sec}, {eta} left")
        }
        None => (ProgressBar::new_spinner(), "{spinner} {bytes}, {bytes_per_sec}"),
    };
    let style = ProgressStyle::with_template(template).unwrap_or_else(|_| ProgressStyle::default_bar());
    bar.with_style(style).with_finish(ProgressFinish::AndClear)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_name_never_leads_out_of_a_directory() {
        assert_eq!(["a/b", "b/", "/b//"].map(copied_name), [Some("b"); 3]);
        assert_eq!(["/", "a/.", "a/..", "~", ""].map(copied_name), [None; 5]);
    }
}
