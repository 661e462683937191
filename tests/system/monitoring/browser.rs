//! Drives headless Chromium through its DevTools pipe.

use std::io::{BufRead, BufReader, Write};
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, Stdio};
use std::sync::mpsc::{Receiver, channel};

use rustix::process::{Pid, Signal, kill_process_group};
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::support::{PATIENCE, wait_for};

pub struct Browser {
    child: Child,
    messages: Receiver<Value>,
    session: Option<Value>,
    calls: u64,
    /// All that the page has reported so far.
    pub events: Vec<Value>,
    _profile: TempDir,
}

impl Browser {
    pub fn open(url: &str) -> Self {
        let profile = TempDir::new().unwrap();
        // The pipe is descriptors 3 and 4. No name resolves, so only loopback can be reached. The
        // sandbox cannot run as root or in a container, and the only page is our own.
        let mut child = Command::new("sh")
            .args([
                "-c",
                r#"exec chromium "$@" 3<&0 4>&1 <&- >/dev/null 2>&1"#,
                "-",
            ])
            .args([
                "--headless",
                "--no-sandbox",
                "--disable-gpu",
                "--disable-dev-shm-usage",
            ])
            .args([
                "--remote-debugging-pipe",
                "--no-proxy-server",
                "--disable-background-networking",
            ])
            .arg("--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1")
            .arg(format!("--user-data-dir={}", profile.path().display()))
            .env("TMPDIR", profile.path())
            .process_group(0)
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .spawn()
            .unwrap();
        let (output, (sender, messages)) =
            (BufReader::new(child.stdout.take().unwrap()), channel());
        std::thread::spawn(move || {
            let texts = output.split(0).map_while(Result::ok);
            let mut messages = texts.map_while(|text| serde_json::from_slice(&text).ok());
            messages.try_for_each(|message| sender.send(message))
        });
        let mut browser = Self {
            child,
            messages,
            session: None,
            calls: 0,
            events: Vec::new(),
            _profile: profile,
        };
        let tab = browser.call("Target.createTarget", json!({"url": "about:blank"}));
        let attach = json!({"targetId": tab["targetId"], "flatten": true});
        browser.session = Some(browser.call("Target.attachToTarget", attach)["sessionId"].take());
        for domain in ["Runtime", "Network", "Log"] {
            browser.call(&format!("{domain}.enable"), json!({}));
        }
        browser.call("Page.navigate", json!({"url": url}));
        browser.wait_until("document.title && document.readyState === 'complete'");
        browser
    }

    pub fn call(&mut self, method: &str, params: Value) -> Value {
        const MISSING: &str = "`chromium` should be on PATH and answer";
        self.calls += 1;
        let mut call = json!({"id": self.calls, "method": method, "params": params});
        if let Some(session) = &self.session {
            call["sessionId"] = session.clone();
        }
        let input = self.child.stdin.as_mut().unwrap();
        input
            .write_all(format!("{call}\0").as_bytes())
            .expect(MISSING);
        loop {
            let mut message = self.messages.recv_timeout(PATIENCE).expect(MISSING);
            if message["id"] == self.calls {
                assert!(message["error"].is_null(), "{method}: {message}");
                return message["result"].take();
            }
            self.events.push(message);
        }
    }

    /// The value of a script, or `null` if it throws.
    pub fn eval(&mut self, script: &str) -> Value {
        let params = json!({"expression": script, "returnByValue": true});
        self.call("Runtime.evaluate", params)["result"]["value"].take()
    }

    pub fn wait_until(&mut self, script: &str) {
        wait_for(script, || {
            (self.eval(&format!("Boolean({script})")) == true).then_some(())
        });
    }

    /// Waits until an element is visible and has these words, and returns its text.
    pub fn wait_to_see(&mut self, selector: &str, words: &str) -> String {
        let element = format!("document.querySelector({})", json!(selector));
        let has_words = format!("{element}.innerText.includes({})", json!(words));
        self.wait_until(&format!("{element}.checkVisibility() && {has_words}"));
        self.eval(&format!("{element}.innerText"))
            .as_str()
            .unwrap()
            .to_owned()
    }

    pub fn click(&mut self, selector: &str) {
        let element = format!("document.querySelector({})", json!(selector));
        self.wait_until(&format!("{element}.checkVisibility()"));
        self.eval(&format!("{element}.click()"));
    }

    /// Types into a field and presses its form's button.
    pub fn submit(&mut self, id: &str, text: &str) {
        let field = format!("document.getElementById('{id}')");
        self.wait_until(&format!("{field}.checkVisibility()"));
        self.eval(&format!("{field}.focus(); {field}.select()"));
        self.call("Input.insertText", json!({"text": text}));
        self.eval(&format!("{field}.form.querySelector('button').click()"));
    }
}

impl Drop for Browser {
    fn drop(&mut self) {
        let _ = kill_process_group(Pid::from_child(&self.child), Signal::KILL);
        let _ = self.child.wait();
    }
}
