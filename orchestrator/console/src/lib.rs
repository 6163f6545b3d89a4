//! The web console: static pages that call the API from the browser, with the key that its user types.
//!
//! The pages hold no data, so they need no key. They load nothing from elsewhere, and their policy lets
//! no text become markup or script. The key stays in the tab's session storage: a cookie would also be
//! sent by pages that sandboxes serve.

use http::{Response, StatusCode};

/// The terminal makes style sheets of its own. With every other source closed, a style can send nothing away.
const POLICY: &str = "default-src 'none'; script-src 'self'; style-src 'self' 'unsafe-inline'; img-src 'self'; \
    connect-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'; \
    require-trusted-types-for 'script'; trusted-types 'none'";

macro_rules! files {
    ($($name:literal),*) => { &[$(($name, include_str!(concat!("../web/", $name)))),*] };
}

macro_rules! libraries {
    ($($name:literal => $path:literal),*) => {
        &[$(($name, include_str!(concat!(env!("OUT_DIR"), "/node_modules/", $path)))),*]
    };
}

const FILES: &[(&str, &str)] = files![
    "actions.js",
    "api.js",
    "builds.js",
    "charts.js",
    "desktop.js",
    "dom.js",
    "errors.js",
    "files.js",
    "icon.svg",
    "index.html",
    "log.js",
    "main.js",
    "network.js",
    "rows.js",
    "sandbox.js",
    "sandboxes.js",
    "state.js",
    "style.css",
    "terminal.js",
    "timeline.js",
    "tree.js"
];

/// `types` has their declarations.
const LIBRARIES: &[(&str, &str)] = libraries![
    "ansi.js" => "ansi-sequence-parser/dist/index.js",
    "xterm.css" => "@xterm/xterm/css/xterm.css",
    "xterm.js" => "@xterm/xterm/lib/xterm.mjs",
    "xterm-fit.js" => "@xterm/addon-fit/lib/addon-fit.mjs",
    "xterm-unicode.js" => "@xterm/addon-unicode11/lib/addon-unicode11.mjs"
];

/// The answer to a GET of `path`, if that is the console's.
pub fn page(path: &str) -> Option<Response<&'static str>> {
    let name = match path {
        "/" | "/console" => {
            return Response::builder()
                .status(StatusCode::FOUND)
                .header("location", "/console/")
                .body("")
                .ok();
        }
        "/console/" => "index.html",
        path => path.strip_prefix("/console/")?,
    };
    let (_, text) = FILES.iter().chain(LIBRARIES).find(|(known, _)| *known == name)?;
    let kind = match name.rsplit('.').next()? {
        "css" => "text/css; charset=utf-8",
        "html" => "text/html; charset=utf-8",
        "svg" => "image/svg+xml",
        _ => "text/javascript; charset=utf-8",
    };
    Response::builder()
        .header("content-type", kind)
        .header("content-security-policy", POLICY)
        .header("cross-origin-opener-policy", "same-origin")
        .header("origin-agent-cluster", "?1")
        .header("x-content-type-options", "nosniff")
        .header("cache-control", "no-cache")
        .body(*text)
        .ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_file_is_served_and_no_other() {
        for entry in std::fs::read_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/web")).unwrap() {
            let name = entry.unwrap().file_name().into_string().unwrap();
            assert!(page(&format!("/console/{name}")).is_some(), "{name}");
        }
        assert!(page("/console/../Cargo.toml").is_none() && page("/sandboxes").is_none());
    }
}
