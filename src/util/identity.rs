//! A TLS certificate and its private key, from PEM files.

use std::path::Path;

use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use rustls::sign::CertifiedKey;

use super::tls_provider;
use crate::{Error, Result};

pub struct Identity {
    pub cert_pem: Vec<u8>,
    pub key_pem: Vec<u8>,
    pub pair: CertifiedKey,
}

impl Identity {
    /// Reads both files, and checks that they belong together. Errors name the settings
    /// `{prefix}_cert` and `{prefix}_key`.
    pub fn read(prefix: &str, cert: &Path, key: &Path) -> Result<Self> {
        let cert_setting = format!("{prefix}_cert");
        let key_setting = format!("{prefix}_key");

        let (cert_pem, chain) = read_pem(&cert_setting, cert, "a certificate", |pem| {
            let chain: Result<Vec<_>, _> = CertificateDer::pem_slice_iter(pem).collect();
            chain.ok().filter(|chain| !chain.is_empty())
        })?;
        let (key_pem, key) = read_pem(&key_setting, key, "an unencrypted private key", |pem| {
            PrivateKeyDer::from_pem_slice(pem).ok()
        })?;

        let pair = CertifiedKey::from_der(chain, key, &tls_provider()).map_err(|error| {
            Error::Invalid(if error.to_string().contains("UnsupportedCertVersion") {
                format!(
                    "`{cert_setting}` is an X.509 version 1 certificate, and version 3 is needed: \
                     sign it with an extension, as `openssl x509 -extfile` does"
                )
            } else {
                format!("`{cert_setting}` and `{key_setting}` are not a usable pair: {error}")
            })
        })?;
        Ok(Self {
            cert_pem,
            key_pem,
            pair,
        })
    }
}

/// Returns a file's bytes, and what `parse` makes of them. The parser's error is left out of ours,
/// because it may quote a private key.
fn read_pem<T>(
    setting: &str,
    path: &Path,
    wanted: &str,
    parse: impl Fn(&[u8]) -> Option<T>,
) -> Result<(Vec<u8>, T)> {
    let invalid = |why| Error::Invalid(format!("`{setting}` ({}) {why}", path.display()));
    let pem = std::fs::read(path).map_err(|error| invalid(format!("cannot be read: {error}")))?;
    let parsed =
        parse(&pem).ok_or_else(|| invalid(format!("does not hold {wanted} in PEM form")))?;
    Ok((pem, parsed))
}
