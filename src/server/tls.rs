//! TLS, through rustls.

use std::path::Path;
use std::sync::Arc;

use tokio_rustls::TlsAcceptor;
use tokio_rustls::rustls::ServerConfig;
use tokio_rustls::rustls::sign::SingleCertAndKey;

use crate::Result;
use crate::util::{Identity, tls_provider};

pub fn acceptor(cert: &Path, key: &Path) -> Result<TlsAcceptor> {
    let identity = SingleCertAndKey::from(Identity::read("tls", cert, key)?.pair);
    let mut config = ServerConfig::builder_with_provider(tls_provider())
        .with_safe_default_protocol_versions()
        .expect("the provider has the default versions")
        .with_no_client_auth()
        .with_cert_resolver(Arc::new(identity));
    config.alpn_protocols = vec![b"http/1.1".to_vec()];
    Ok(Arc::new(config).into())
}
