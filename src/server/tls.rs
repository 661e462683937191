//! TLS, through rustls.

use std::fmt::Display;
use std::path::Path;
use std::sync::Arc;

use tokio_rustls::TlsAcceptor;
use tokio_rustls::rustls::ServerConfig;
use tokio_rustls::rustls::pki_types::pem::{self, PemObject};
use tokio_rustls::rustls::pki_types::{CertificateDer, PrivateKeyDer};

use crate::util::tls_provider;
use crate::{Error, Result};

pub fn acceptor(cert: &Path, key: &Path) -> Result<TlsAcceptor> {
    let chain = CertificateDer::pem_file_iter(cert)
        .and_then(Iterator::collect::<Result<Vec<_>, _>>)
        .and_then(|chain| {
            if chain.is_empty() {
                Err(pem::Error::NoItemsFound)
            } else {
                Ok(chain)
            }
        })
        .map_err(|error| unreadable("tls_cert", cert, "a certificate", error))?;
    let key = PrivateKeyDer::from_pem_file(key)
        .map_err(|error| unreadable("tls_key", key, "an unencrypted private key", error))?;
    let mut config = ServerConfig::builder_with_provider(tls_provider())
        .with_safe_default_protocol_versions()
        .and_then(|builder| builder.with_no_client_auth().with_single_cert(chain, key))
        .map_err(|error| {
            Error::Invalid(format!(
                "`tls_cert` and `tls_key` are not a usable pair: {error}"
            ))
        })?;
    config.alpn_protocols = vec![b"http/1.1".to_vec()];
    Ok(Arc::new(config).into())
}

/// A parser's message may quote the file, so only the system's is passed on.
fn unreadable(setting: &str, path: &Path, wanted: impl Display, error: pem::Error) -> Error {
    let path = path.display();
    Error::Invalid(match error {
        pem::Error::Io(error) => format!("`{setting}` ({path}) cannot be read: {error}"),
        _ => format!("`{setting}` ({path}) does not hold {wanted} in PEM form"),
    })
}
