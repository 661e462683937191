//! TLS, through rustls.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use parking_lot::RwLock;
use tokio_rustls::TlsAcceptor;
use tokio_rustls::rustls::ServerConfig;
use tokio_rustls::rustls::sign::SingleCertAndKey;

use crate::Result;
use crate::util::{Identity, tls_provider};

/// The server's certificate. A new connection uses the one that was loaded last.
pub struct Tls {
    cert: PathBuf,
    key: PathBuf,
    acceptor: RwLock<TlsAcceptor>,
}

impl Tls {
    pub fn read(cert: &Path, key: &Path) -> Result<Self> {
        Ok(Self {
            acceptor: RwLock::new(load_acceptor(cert, key)?),
            cert: cert.into(),
            key: key.into(),
        })
    }

    /// Reads the files again. If they cannot be used, the present certificate stays.
    pub fn reload(&self) -> Result<()> {
        *self.acceptor.write() = load_acceptor(&self.cert, &self.key)?;
        Ok(())
    }

    pub(super) fn acceptor(&self) -> TlsAcceptor {
        self.acceptor.read().clone()
    }
}

fn load_acceptor(cert: &Path, key: &Path) -> Result<TlsAcceptor> {
    let identity = SingleCertAndKey::from(Identity::read("tls", cert, key)?.pair);
    let mut config = ServerConfig::builder_with_provider(tls_provider())
        .with_safe_default_protocol_versions()
        .expect("the provider has the default versions")
        .with_no_client_auth()
        .with_cert_resolver(Arc::new(identity));
    config.alpn_protocols = vec![b"http/1.1".to_vec()];
    Ok(Arc::new(config).into())
}
