use std::net::TcpStream;
use std::path::Path;
use std::sync::Arc;

use rustls::{ClientConfig, ClientConnection, RootCertStore};
use ureq::tls::{Certificate, RootCerts, TlsConfig};

use super::wire::Wire;
use super::{WORKER, with_tokens};
use crate::support::{Builder, PATIENCE, Server, firstseen, wait_for};

/// Writes NAME.crt and NAME.key, and returns the certificate.
fn certify(dir: &Path, name: &str) -> Certificate<'static> {
    let made = rcgen::generate_simple_self_signed(["127.0.0.1".to_owned()]).unwrap();
    std::fs::write(dir.join(format!("{name}.crt")), made.cert.pem()).unwrap();
    std::fs::write(
        dir.join(format!("{name}.key")),
        made.signing_key.serialize_pem(),
    )
    .unwrap();
    Certificate::from_der(made.cert.der()).to_owned()
}

fn with_tls(dir: &Path, cert: &str, key: &str) -> Builder {
    with_tokens()
        .env("FIRSTSEEN_TLS_CERT", dir.join(cert))
        .env("FIRSTSEEN_TLS_KEY", dir.join(key))
}

fn claim(server: &Server, trusted: &Certificate<'static>) -> Result<String, ureq::Error> {
    let tls = TlsConfig::builder()
        .unversioned_rustls_crypto_provider(firstseen::internals::util::tls_provider())
        .root_certs(RootCerts::new_with_certs(std::slice::from_ref(trusted)));
    let config = ureq::Agent::config_builder()
        .proxy(None)
        .tls_config(tls.build());
    let mut reply = (config.build().new_agent())
        .post(format!("https://{}/check-and-add", server.addr()))
        .header("authorization", format!("Bearer {WORKER}"))
        .send(r#"{"key": "a"}"#)?;
    reply.body_mut().read_to_string()
}

#[test]
fn a_hangup_reloads_a_usable_certificate() {
    let dir = tempfile::tempdir().unwrap();
    let old = certify(dir.path(), "a");
    let mut server = with_tls(dir.path(), "a.crt", "a.key").start();
    let hang_up = |server: &mut Server, words: &str| {
        server.signal(rustix::process::Signal::HUP);
        wait_for(words, || server.logs().contains(words).then_some(()));
    };
    std::fs::write(dir.path().join("a.key"), "half written").unwrap();
    hang_up(&mut server, "keeping the old certificate");
    claim(&server, &old).unwrap();

    let new = certify(dir.path(), "a");
    hang_up(&mut server, "reloaded the certificate");
    claim(&server, &new).unwrap();
    claim(&server, &old).unwrap_err();
}

#[test]
fn a_client_that_trusts_the_certificate_is_served_and_so_is_the_probe() {
    let dir = tempfile::tempdir().unwrap();
    let certificate = certify(dir.path(), "a");
    let builder = with_tls(dir.path(), "a.crt", "a.key");
    let mut server = builder.args(["--header-timeout", "3s"]).start();
    let mut silent = Wire::to(&server);

    assert_eq!(claim(&server, &certificate).unwrap(), r#"{"new":true}"#);
    assert!(
        !Wire::to(&server)
            .get("/healthz")
            .rest()
            .starts_with(b"HTTP")
    );

    let probe = firstseen()
        .args(["health", "--listen", &server.addr().to_string()])
        .output();
    assert!(probe.as_ref().unwrap().status.success(), "{probe:?}");
    assert_eq!(silent.rest(), b"");
    assert!(server.terminate().success());
}

#[test]
fn connections_that_are_silent_after_their_handshake_make_way() {
    let dir = tempfile::tempdir().unwrap();
    let certificate = certify(dir.path(), "a");
    let server = with_tls(dir.path(), "a.crt", "a.key")
        .args(["--max-connections", "2", "--header-timeout", "1h"])
        .start();

    let mut roots = RootCertStore::empty();
    roots.add(certificate.der().to_vec().into()).unwrap();
    let config = ClientConfig::builder_with_provider(firstseen::internals::util::tls_provider())
        .with_safe_default_protocol_versions()
        .unwrap()
        .with_root_certificates(roots)
        .with_no_client_auth();
    let config = Arc::new(config);
    let mut silent = Vec::new();
    for _ in 0..100 {
        let mut socket = TcpStream::connect(server.addr()).unwrap();
        socket.set_read_timeout(Some(PATIENCE)).unwrap();
        let mut tls = ClientConnection::new(config.clone(), server.addr().ip().into()).unwrap();
        tls.complete_io(&mut socket).unwrap();
        silent.push(socket);
    }

    // The last handshakes count against the cap until the server has finished them too.
    let answer = wait_for("a claim", || claim(&server, &certificate).ok());
    assert_eq!(answer, r#"{"new":true}"#);
}

#[test]
fn unusable_files_stop_start_up_with_the_setting_s_name() {
    let dir = tempfile::tempdir().unwrap();
    certify(dir.path(), "a");
    certify(dir.path(), "b");
    let cases = [
        (with_tls(dir.path(), "missing", "a.key"), "`tls_cert`"),
        (with_tls(dir.path(), "a.key", "a.key"), "`tls_cert`"),
        (with_tls(dir.path(), "a.crt", "a.crt"), "`tls_key`"),
        (with_tls(dir.path(), "a.crt", "b.key"), "not a usable pair"),
        (
            Server::builder().args(["--tls-cert", "a.crt"]),
            "both or neither",
        ),
    ];
    for (builder, words) in cases {
        let refusal = builder.refused();
        assert!(refusal.stderr.contains(words), "{refusal:?}");
    }
}
