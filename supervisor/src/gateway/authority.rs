//! The certificate authority that one cell trusts. Its key is only ever in the supervisor's memory.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use anyhow::Result;
use parking_lot::Mutex;
use pinfold_policy::network::HostName;
use rcgen::{
    BasicConstraints, CertificateParams, CertifiedIssuer, DnType, ExtendedKeyUsagePurpose, IsCa,
    KeyPair, KeyUsagePurpose,
};
use rustls::ServerConfig;
use rustls::pki_types::PrivatePkcs8KeyDer;

const DAY: Duration = Duration::from_secs(24 * 60 * 60);
const MOST_KEPT: usize = 128;

pub struct Authority {
    issuer: CertifiedIssuer<'static, KeyPair>,
    servers: Mutex<HashMap<HostName, Arc<ServerConfig>>>,
}

fn named(name: &str, hosts: Vec<String>) -> Result<CertificateParams> {
    let mut params = CertificateParams::new(hosts)?;
    params.distinguished_name.push(DnType::CommonName, name);
    (params.not_before, params.not_after) = (
        (SystemTime::now() - DAY).into(),
        (SystemTime::now() + 365 * DAY).into(),
    );
    Ok(params)
}

/// rcgen's default curve takes ten times as long, which a starting cell would wait for.
fn new_key() -> Result<KeyPair> {
    Ok(KeyPair::generate_for(&rcgen::PKCS_ECDSA_P256_SHA256)?)
}

impl Authority {
    pub fn new() -> Result<Self> {
        let mut params = named("Pinfold cell authority", Vec::new())?;
        params.is_ca = IsCa::Ca(BasicConstraints::Constrained(0));
        params.key_usages = vec![KeyUsagePurpose::KeyCertSign, KeyUsagePurpose::CrlSign];
        Ok(Self {
            issuer: CertifiedIssuer::self_signed(params, new_key()?)?,
            servers: Mutex::default(),
        })
    }

    pub fn certificate(&self) -> String {
        self.issuer.pem()
    }

    /// What answers a TLS handshake in the name of `host`.
    pub fn server(&self, host: &HostName) -> Result<Arc<ServerConfig>> {
        if let Some(server) = self.servers.lock().get(host) {
            return Ok(server.clone());
        }
        let aliases = ["localhost", "127.0.0.1"].into_iter().filter(|alias| {
            alias
                .parse()
                .is_ok_and(|alias| alias != *host && host.is_same(&alias))
        });
        let names = aliases.map(String::from).chain([host.bare()]).collect();
        let (mut params, key) = (named("Pinfold gateway", names)?, new_key()?);
        // Python's strict verification asks for all three.
        params.use_authority_key_identifier_extension = true;
        params.is_ca = IsCa::ExplicitNoCa;
        params.extended_key_usages = vec![ExtendedKeyUsagePurpose::ServerAuth];
        let chain = vec![params.signed_by(&key, &self.issuer)?.der().clone()];
        let mut server = ServerConfig::builder_with_provider(super::tls_provider())
            .with_safe_default_protocol_versions()?
            .with_no_client_auth()
            .with_single_cert(chain, PrivatePkcs8KeyDer::from(key.serialize_der()).into())?;
        server.alpn_protocols = vec![b"http/1.1".into(), b"http/1.0".into()];
        server.send_tls13_tickets = 0;
        let (server, mut servers) = (Arc::new(server), self.servers.lock());
        if servers.len() >= MOST_KEPT {
            servers.clear();
        }
        servers.insert(host.clone(), server.clone());
        Ok(server)
    }
}
