//! Which servers the client trusts.

use rustls::pki_types::CertificateDer;
use rustls::pki_types::pem::PemObject;
use rustls::{ClientConfig, RootCertStore};

use crate::util::tls_provider;
use crate::{Error, Result};

/// Trusts the certificates in `ca_pem`, or else Mozilla's public authorities.
pub fn config(ca_pem: Option<&[u8]>) -> Result<ClientConfig> {
    let mut roots = RootCertStore::empty();
    match ca_pem {
        None => roots.extend(webpki_roots::TLS_SERVER_ROOTS.iter().cloned()),
        Some(pem) => {
            roots.add_parsable_certificates(CertificateDer::pem_slice_iter(pem).flatten());
        }
    }
    if roots.is_empty() {
        return Err(Error::Invalid(
            "the CA's PEM text holds no certificate".into(),
        ));
    }

    let builder = ClientConfig::builder_with_provider(tls_provider())
        .with_safe_default_protocol_versions()
        .map_err(|why| Error::Tls(why.to_string()))?;
    Ok(builder.with_root_certificates(roots).with_no_client_auth())
}
