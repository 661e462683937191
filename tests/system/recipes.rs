//! Runs the shell blocks of docs/recipes.md. Each test is named after its recipe's heading.

use std::io::{BufRead, BufReader, Write};
use std::net::TcpListener;
use std::path::Path;
use std::process::Stdio;
use std::{fs, thread};

use serde_json::json;
use tempfile::TempDir;

use crate::support::server::clean_command;
use crate::support::set::{Set, keys, sorted};
use crate::support::stores::{Kind, Store};
use crate::support::{Server, wait_for};

const PAGE: &str = include_str!("../../docs/recipes.md");

/// The blocks of one recipe, and the folder that they run in.
struct Recipe {
    blocks: Vec<String>,
    folder: TempDir,
}

impl Recipe {
    fn named(heading: &str) -> Self {
        let mut sections = PAGE.split("\n## ");
        let section = sections.find(|text| text.starts_with(heading)).unwrap();
        let blocks = section.split("```sh\n").skip(1);
        Self {
            blocks: Vec::from_iter(blocks.map(|rest| rest.split("```").next().unwrap().into())),
            folder: TempDir::new().unwrap(),
        }
    }

    fn read(&self, name: &str) -> String {
        fs::read_to_string(self.folder.path().join(name)).unwrap()
    }

    /// Returns what the block printed.
    #[track_caller]
    fn run(&self, block: usize, server: &Server, variables: &[(&str, &str)]) -> String {
        let programs = Path::new(env!("CARGO_BIN_EXE_firstseen")).parent().unwrap();
        let path = format!("{}:{}", programs.display(), std::env::var("PATH").unwrap());
        let ran = clean_command("bash".as_ref())
            .args(["-euo", "pipefail", "-c", &self.blocks[block]])
            .envs([
                ("PATH", &*path),
                ("FIRSTSEEN_SERVER", server.url()),
                ("no_proxy", "*"),
            ])
            .envs(variables.iter().copied())
            .current_dir(&self.folder)
            .stdin(Stdio::null())
            .output()
            .unwrap();
        assert!(ran.status.success(), "{ran:?}");
        String::from_utf8(ran.stdout).unwrap()
    }
}

fn pages(server: &Server) -> Set {
    let set = Set::at(&[server], "pages");
    set.create(json!({"keys": "url"}));
    set
}

#[test]
fn every_recipe_has_a_test() {
    for section in PAGE.split("\n## ").skip(1) {
        let name = section
            .lines()
            .next()
            .unwrap()
            .to_lowercase()
            .replace(' ', "_");
        assert!(
            include_str!("recipes.rs").contains(&format!("fn {name}()")),
            "{name}"
        );
    }
}

#[test]
fn recrawl_daily() {
    let (mut recipe, link) = (Recipe::named("Recrawl daily"), "https://shop.example/a\n");
    fs::write(recipe.folder.path().join("links.txt"), link).unwrap();
    for (ttl, second_run) in [("23h", ""), ("1ms", link)] {
        recipe.blocks[0] = recipe.blocks[0].replace("23h", ttl);
        let server = Server::start();
        for printed in [link, second_run] {
            recipe.run(0, &server, &[]);
            assert_eq!(recipe.read("to-fetch.txt"), printed);
        }
    }
}

#[test]
fn recrawl_on_change() {
    let recipe = Recipe::named("Recrawl on change");
    let comments = recipe.blocks[0]
        .lines()
        .filter_map(|line| line.split_once("# "));
    let shown = String::from_iter(comments.map(|(_, answer)| answer));
    assert_eq!(recipe.run(0, &Server::start(), &[]), shown);
}

#[test]
fn retry_failures() {
    let (recipe, server) = (Recipe::named("Retry failures"), Server::start());
    let set = pages(&server);
    let lease = set.lease("1h");
    for (path, reason) in [("a", "http_503"), ("shop/b", "timeout"), ("c", "http_410")] {
        let key = format!("https://a.example/{path}");
        set.claim_under(&lease, [&key]);
        set.fail(
            &lease,
            json!({"key": key, "reason": reason, "retry": false}),
        );
    }
    recipe.run(0, &server, &[]);
    assert_eq!(
        set.reclaim(&lease, 9),
        ["https://a.example/a", "https://a.example/shop/b"]
    );
}

#[test]
fn forget_a_site() {
    let (server, other) = (Server::start(), "https://shop.example.org/");
    let set = pages(&server);
    set.claim(["https://shop.example/a", "http://shop.example", other]);
    Recipe::named("Forget a site").run(0, &server, &[]);
    assert_eq!(set.export(), [other]);
}

#[test]
fn find_a_crawler_trap() {
    let (recipe, server) = (Recipe::named("Find a crawler trap"), Server::start());
    let (set, real) = (
        pages(&server),
        ["https://events.example/about", "https://shop.example/"],
    );
    set.claim(real);
    set.queue(keys("https://events.example/calendar/?day=", 500));
    let shown = recipe.run(0, &server, &[]);
    assert!(
        shown.starts_with("events.example\t501\n") && shown.contains(" 500 calendar\n"),
        "{shown}"
    );
    recipe.run(1, &server, &[]);
    assert_eq!((set.export(), set.work_counts()), (sorted(real), [0; 3]));
}

#[test]
fn share_work_among_workers() {
    let (recipe, server) = (Recipe::named("Share work"), Server::start());
    let examples = Path::new(env!("CARGO_MANIFEST_DIR")).join("examples");
    std::os::unix::fs::symlink(examples, recipe.folder.path().join("examples")).unwrap();
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let site = format!("http://{}/", listener.local_addr().unwrap());
    thread::spawn(move || {
        let page = String::from_iter((0..30).map(|n| format!("<a href=\"/{n}\">")));
        for mut stream in listener.incoming().flatten() {
            let mut head = BufReader::new(&stream).lines().map_while(Result::ok);
            head.find(String::is_empty);
            let _ = write!(stream, "HTTP/1.1 200 OK\r\nConnection: close\r\n\r\n{page}");
        }
    });
    recipe.run(0, &server, &[("SITE", &site)]);
    let fetched = String::from_iter((1..=3).map(|n| recipe.read(&format!("fetched-{n}.txt"))));
    let fetched = sorted(fetched.lines().filter_map(|line| line.split(' ').next()));
    assert_eq!(fetched, sorted(keys(&site, 30).into_iter().chain([site])));
}

#[test]
fn move_a_redis_set_over() {
    let (store, server) = (Store::lone(Kind::Redis), Server::start());
    let members = ["https://shop.example/café", "two words", "\"quoted\""];
    store.nodes[0].ask::<u64>(&[&["SADD", "seen"], &members[..]].concat());
    let url = format!("redis://{}", store.nodes[0].address());
    let shown = Recipe::named("Move a Redis set").run(0, &server, &[("REDIS_URL", &url)]);
    assert_eq!(shown, "3\ncount\t3\n");
    assert_eq!(Set::at(&[&server], "seen").export(), sorted(members));
}

#[test]
fn rotate_a_token() {
    let recipe = Recipe::named("Rotate a token");
    let file = recipe.folder.path().join("worker-tokens");
    fs::write(&file, "old").unwrap();
    let server = Server::builder()
        .env("FIRSTSEEN_WORKER_TOKEN_FILE", file)
        .start();
    let (pid, works) = (server.pid().to_string(), |token: &str| {
        server.with_token(token).get("/params").status == 200
    });

    recipe.run(0, &server, &[("SERVER_PID", &pid)]);
    let new = recipe.read("new-token");
    wait_for("the new token", || {
        assert!(works("old"));
        works(new.trim()).then_some(())
    });
    assert!(works("old"));
    recipe.run(1, &server, &[("SERVER_PID", &pid)]);
    wait_for("the old token to go", || {
        assert!(works(new.trim()));
        (!works("old")).then_some(())
    });
}

#[test]
fn recover_from_damage() {
    let recipe = Recipe::named("Recover from damage");
    let data = recipe.folder.path().join("firstseen-data");
    let builder = Server::builder().args(["--write-buffer", "1MiB"]);
    let mut server = builder.data_dir(&data).start();
    let set = Set::at(&[&server], "default");
    for batch in keys("https://shop.example/", 30_000).chunks(1000) {
        set.claim(batch);
    }
    let files = |extension: &'static str| {
        let paths = fs::read_dir(&data)
            .unwrap()
            .map(|file| file.unwrap().path());
        paths.filter(move |path| path.extension() == Some(extension.as_ref()))
    };
    wait_for("the flush", || (files("log").count() == 1).then_some(()));
    assert!(server.terminate().success());
    let table = files("table")
        .max_by_key(|path| path.metadata().unwrap().len())
        .unwrap();
    let mut bytes = fs::read(&table).unwrap();
    bytes[5000..5064].fill(7);
    fs::write(table, bytes).unwrap();

    assert!(recipe.run(0, &server, &[]).contains("may have lost keys"));
    server.restart();
    assert!((29_000..30_000).contains(&set.export().len()));
}
