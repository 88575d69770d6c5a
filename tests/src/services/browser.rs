//! Headless Chromium, driven through WebDriver.

use std::path::Path;
use std::process::{Command, Stdio};
use std::time::Duration;
use std::{fs, thread};

use base64::prelude::*;
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::{
    DEFAULT_TIMEOUT, PortBlock, Process, create_http_agent, create_temp_dir, wait_for, wait_until, wait_until_equal,
};

/// Reading text forces a layout, which is slow enough to starve the page if it is repeated without a pause.
const POLL_INTERVAL: Duration = Duration::from_millis(50);

pub struct Browser {
    session_url: String,
    _driver: Process,
    _ports: PortBlock,
    /// Holds the profile and the downloads.
    directory: TempDir,
}

impl Browser {
    pub fn start() -> Self {
        let (ports, dir) = (PortBlock::reserve(), create_temp_dir());
        let (mut command, base_url) = (Command::new("chromedriver"), format!("http://{}", ports.address(0)));
        command.arg(format!("--port={}", ports.address(0).port())).env("TMPDIR", dir.path()).stdout(Stdio::null());
        let driver = Process::spawn("chromedriver", &mut command, &dir.path().join("stderr"));
        wait_until("chromedriver to listen", || create_http_agent().get(format!("{base_url}/status")).call().is_ok());

        let flags = "headless disable-gpu disable-quic no-first-run disable-background-networking \
                     disable-component-update disable-sync no-proxy-server window-size=1280,1000";
        // Chromium does not start as root with its sandbox.
        let root_flag = rustix::process::geteuid().is_root().then_some("no-sandbox");
        let resolver_flag = "host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1";
        let args: Vec<_> = flags.split(' ').chain(root_flag).chain([resolver_flag]).collect();
        let options = json!({ "args": args, "prefs": { "download.default_directory": dir.path() } });
        let capabilities = json!({ "goog:chromeOptions": options, "goog:loggingPrefs": { "browser": "ALL" } });
        let created =
            post_json(&format!("{base_url}/session"), json!({ "capabilities": { "alwaysMatch": capabilities } }));
        let session_url =
            format!("{base_url}/session/{}", created["sessionId"].as_str().expect("the response has no sessionId"));
        Self { session_url, _driver: driver, _ports: ports, directory: dir }
    }

    pub fn open_url(&self, url: &str) {
        self.send_command("url", json!({ "url": url }));
    }

    pub fn reload_page(&self) {
        self.send_command("refresh", json!({}));
    }

    /// Replaces the text of the input field that matches `selector`. `\n` presses Enter.
    pub fn type_text(&self, selector: &str, text: &str) {
        let id = self.wait_for_element(selector, "");
        self.send_command(&format!("element/{id}/clear"), json!({}));
        self.send_command(&format!("element/{id}/value"), json!({ "text": text }));
    }

    /// Clicks the first element that matches `selector` and whose text contains `text`.
    #[track_caller]
    pub fn click_element(&self, selector: &str, text: &str) {
        let id = self.wait_for_element(selector, text);
        self.send_command(&format!("element/{id}/click"), json!({}));
    }

    /// Presses each character's key on the focused element. `\t` is Tab, `\n` Enter and `\x1b` Escape.
    pub fn press_keys(&self, text: &str) {
        let keys = text.chars().map(|character| match character {
            '\t' => '\u{e004}',
            '\n' => '\u{e007}',
            '\x1b' => '\u{e00c}',
            character => character,
        });
        let actions = keys.flat_map(|key| ["keyDown", "keyUp"].map(|kind| json!({ "type": kind, "value": key })));
        let keyboard = json!({ "type": "key", "id": "keyboard", "actions": Vec::from_iter(actions) });
        self.send_command("actions", json!({ "actions": [keyboard] }));
    }

    pub fn evaluate_expression(&self, expression: &str) -> Value {
        self.send_command("execute/sync", json!({ "script": format!("return {expression}"), "args": [] }))
    }

    /// Returns the visible text of every element that matches `selector`, one per line.
    pub fn get_visible_text(&self, selector: &str) -> String {
        let elements = format!("[...document.querySelectorAll({})]", json!(selector));
        let text = self.evaluate_expression(&format!("{elements}.map(element => element.innerText).join('\\n')"));
        text.as_str().expect("invalid text").into()
    }

    /// Waits until the text of the elements that match `selector` contains `expected`, and returns that text.
    #[track_caller]
    pub fn wait_for_text(&self, selector: &str, expected: &str) -> String {
        let mut text = String::new();
        wait_until_equal(&format!("{expected:?} in {selector}"), None, || {
            text = self.get_visible_text(selector);
            (!text.contains(expected)).then(|| {
                thread::sleep(POLL_INTERVAL);
                text.clone()
            })
        });
        text
    }

    pub fn set_viewport(&self, [width, height]: [u32; 2], is_mobile: bool) {
        let metrics = json!({ "width": width, "height": height, "deviceScaleFactor": 1, "mobile": is_mobile });
        self.send_devtools_command("Emulation.setDeviceMetricsOverride", metrics);
    }

    /// Returns the width of the page's content, which exceeds the viewport's if the page scrolls horizontally.
    pub fn get_page_width(&self) -> u32 {
        serde_json::from_value(self.evaluate_expression("document.documentElement.scrollWidth")).expect("invalid width")
    }

    /// `scheme` is `light` or `dark`.
    pub fn set_color_scheme(&self, scheme: &str) {
        let features = json!({ "features": [{ "name": "prefers-color-scheme", "value": scheme }] });
        self.send_devtools_command("Emulation.setEmulatedMedia", features);
    }

    /// Waits for the download of `file_name`, and returns its content.
    pub fn read_download(&self, file_name: &str) -> String {
        wait_for("the download", DEFAULT_TIMEOUT, || {
            fs::read_to_string(self.directory.path().join(file_name)).ok().filter(|text| !text.is_empty())
        })
    }

    /// Returns the console messages logged since the last call.
    pub fn take_console_messages(&self) -> Vec<String> {
        let entries = self.send_command("se/log", json!({ "type": "browser" }));
        entries.as_array().into_iter().flatten().map(|entry| entry["message"].to_string()).collect()
    }

    pub fn save_screenshot(&self, file: &Path) {
        let screenshot = self.send_devtools_command("Page.captureScreenshot", json!({ "captureBeyondViewport": true }));
        fs::write(
            file,
            BASE64_STANDARD
                .decode(screenshot["data"].as_str().expect("the response has no screenshot data"))
                .expect("invalid base64"),
        )
        .expect("failed to write the file");
    }

    #[track_caller]
    fn wait_for_element(&self, selector: &str, text: &str) -> String {
        let elements = format!("[...document.querySelectorAll({})]", json!(selector));
        let expression = format!("{elements}.find(element => element.textContent.includes({}))", json!(text));
        wait_for(&format!("an element with {text:?} that matches {selector}"), DEFAULT_TIMEOUT, || {
            Some(self.evaluate_expression(&expression).as_object()?.values().next()?.as_str()?.to_owned())
        })
    }

    fn send_devtools_command(&self, command: &str, params: Value) -> Value {
        self.send_command("goog/cdp/execute", json!({ "cmd": command, "params": params }))
    }

    fn send_command(&self, path: &str, body: Value) -> Value {
        post_json(&format!("{}/{path}", self.session_url), body)
    }
}

impl Drop for Browser {
    fn drop(&mut self) {
        let _ = create_http_agent().delete(&self.session_url).call();
    }
}

fn post_json(url: &str, body: Value) -> Value {
    let mut response = create_http_agent().post(url).send_json(body).expect("the request to chromedriver failed");
    let mut reply: Value = response.body_mut().read_json().expect("invalid JSON");
    assert!(response.status().is_success(), "{url}: {reply}");
    reply["value"].take()
}
