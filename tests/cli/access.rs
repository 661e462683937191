//! Tokens and TLS.

use rcgen::{BasicConstraints, CertificateParams, CertifiedIssuer, DnType, IsCa, KeyPair};

use super::run::{Folder, finish};
use crate::support::Server;

const WORKER: (&str, &str) = ("FIRSTSEEN_WORKER_TOKEN", "worker-0123456789abcdef");
const ADMIN: (&str, &str) = ("FIRSTSEEN_ADMIN_TOKEN", "admin-0123456789abcdef");

#[test]
fn each_command_finds_the_token_that_it_needs() {
    let folder = Folder::new();
    let server = Server::builder()
        .env(WORKER.0, WORKER.1)
        .env(ADMIN.0, ADMIN.1)
        .start();
    let run = |args: &str, variables: &[(&str, &str)]| {
        let mut command = folder.command(args);
        command.env("FIRSTSEEN_SERVER", server.url());
        let ran = finish(
            command.envs(variables.iter().copied()).spawn().unwrap(),
            "a\n",
        );
        assert!(!ran.stderr.contains("0123456789abcdef"), "{}", ran.stderr);
        ran
    };
    run("import", &[]).exits(1).says("401").says(WORKER.0);
    run("import", &[(WORKER.0, "wrong-0123456789abcdef")])
        .exits(1)
        .says("401");
    run("import", &[WORKER]).exits(0);
    let empty = [(WORKER.0, ""), ("FIRSTSEEN_CA_FILE", "")];
    run("import", &[ADMIN, empty[0], empty[1]]).exits(0);

    folder.write("token", format!("\u{feff}{}\r\n", ADMIN.1));
    folder.write("two-tokens", format!("{}\n{}\n", ADMIN.1, WORKER.1));
    for command in ["export", "backup all"] {
        run(command, &[WORKER]).exits(1).says("403").says(ADMIN.0);
        run(command, &[WORKER, ADMIN]).exits(0);
        run(command, &[("FIRSTSEEN_ADMIN_TOKEN_FILE", "token")]).exits(0);
        run(&format!("{command} --token-file token"), &[WORKER]).exits(0);
    }
    run("export --token-file two-tokens", &[]).exits(0);
    run("export --server http://me:0123456789abcdef@127.0.0.1", &[])
        .exits(2)
        .says("password");
}

fn authority(name: &str) -> CertifiedIssuer<'static, KeyPair> {
    let mut params = CertificateParams::default();
    params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
    params.distinguished_name.push(DnType::CommonName, name);
    CertifiedIssuer::self_signed(params, KeyPair::generate().unwrap()).unwrap()
}

#[test]
fn a_private_authority_is_trusted_only_when_named() {
    let (folder, ours, key) = (
        Folder::new(),
        authority("ours"),
        KeyPair::generate().unwrap(),
    );
    let params = CertificateParams::new(["127.0.0.1".to_owned()]).unwrap();
    folder.write("cert.pem", params.signed_by(&key, &ours).unwrap().pem());
    folder.write("key.pem", key.serialize_pem());
    folder.write("other.pem", authority("other").pem());
    folder.write("bundle.pem", authority("other").pem() + &ours.pem());
    let server = Server::builder()
        .env("FIRSTSEEN_TLS_CERT", folder.path("cert.pem"))
        .env("FIRSTSEEN_TLS_KEY", folder.path("key.pem"))
        .start();

    let run = |args: &str| folder.run_at(server.url(), args, "a\n");
    run("import").exits(1).says("--ca-file");
    run("import --ca-file other.pem")
        .exits(1)
        .says("certificate");
    run("import --ca-file key.pem")
        .exits(1)
        .says("no certificate");
    run("import --ca-file bundle.pem").exits(0).says("1 new");
    assert_eq!(run("export --ca-file bundle.pem").ok(), "a\n");
    run("backup all --ca-file bundle.pem").exits(0);
}
