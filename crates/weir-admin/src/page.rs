//! Serves the console's files from the binary. They contain no data, so they need no token.

use axum::extract::Path;
use axum::http::StatusCode;
use axum::http::header::{
    CACHE_CONTROL, CONTENT_SECURITY_POLICY, CONTENT_TYPE, REFERRER_POLICY, X_CONTENT_TYPE_OPTIONS,
};
use axum::response::{IntoResponse, Response};

/// Allows only these files and requests to the admin port. Trusted Types make the browser refuse to parse text as HTML.
const POLICY: &str = "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; \
    base-uri 'none'; form-action 'none'; frame-ancestors 'none'; require-trusted-types-for 'script'; trusted-types 'none'";

macro_rules! include_files {
    ($($path:literal),* $(,)?) => { &[$(($path, include_str!(concat!("../page/", $path)))),*] };
}

/// Each file's path in `page/`, and its content.
const FILES: &[(&str, &str)] = include_files![
    "actions.js",
    "api.js",
    "charts.js",
    "components.css",
    "components.js",
    "dialog.js",
    "dom.js",
    "format.js",
    "icon.svg",
    "index.html",
    "layout.css",
    "main.js",
    "names.js",
    "resources.js",
    "route.js",
    "shell.js",
    "views/brokers.js",
    "views/client.js",
    "views/clients.js",
    "views/findings.js",
    "views/history.js",
    "views/limits.js",
    "views/overview.js",
    "views/proxies.js",
    "views/rules.js",
    "views/tenants.js",
    "views/usage.js",
    "views/verdicts.js",
];

pub(crate) async fn get_index() -> Response {
    get_file(Path("index.html".into())).await
}

pub(crate) async fn get_file(Path(path): Path<String>) -> Response {
    let Some((_, content)) = FILES.iter().find(|(file_path, _)| *file_path == path) else {
        return StatusCode::NOT_FOUND.into_response();
    };
    let content_type = match path.rsplit('.').next() {
        Some("js") => "text/javascript; charset=utf-8",
        Some("css") => "text/css; charset=utf-8",
        Some("svg") => "image/svg+xml",
        _ => "text/html; charset=utf-8",
    };
    let headers = [
        (CONTENT_TYPE, content_type),
        (CONTENT_SECURITY_POLICY, POLICY),
        (X_CONTENT_TYPE_OPTIONS, "nosniff"),
        (REFERRER_POLICY, "no-referrer"),
        // A cached module could be of another version than the API.
        (CACHE_CONTROL, "no-store"),
    ];
    (headers, *content).into_response()
}
