//! The cell's resolver. Each name gets a loopback address of its own, which is how the gateway
//! knows where a connection is meant to go. No query leaves the cell.

use std::collections::HashMap;
use std::net::{IpAddr, Ipv4Addr};
use std::sync::Arc;

use pinfold_policy::network::HostName;
use pinfold_policy::posture::GATEWAY_ADDRESS;
use simple_dns::rdata::RData;
use simple_dns::{CLASS, Packet, PacketFlag, QTYPE, RCODE, ResourceRecord, TYPE};
use tokio::net::UdpSocket;

use super::Gateway;

/// Past this many, the oldest address is given out again.
const MOST_NAMES: usize = 4096;
const FIRST: u32 = GATEWAY_ADDRESS.to_bits() + 1;

#[derive(Default)]
pub struct Names {
    slots: Vec<String>,
    by_name: HashMap<String, usize>,
    given: usize,
}

impl Names {
    pub fn address_of(&mut self, name: &str) -> Ipv4Addr {
        let slot = self.by_name.get(name).copied().unwrap_or_else(|| {
            let slot = self.given % MOST_NAMES;
            self.given += 1;
            match self.slots.get_mut(slot) {
                Some(old) => _ = self.by_name.remove(&std::mem::replace(old, name.into())),
                None => self.slots.push(name.into()),
            }
            self.by_name.insert(name.into(), slot);
            slot
        });
        Ipv4Addr::from_bits(FIRST + slot as u32)
    }

    pub fn name_at(&self, address: IpAddr) -> Option<String> {
        let IpAddr::V4(address) = address else {
            return None;
        };
        self.slots
            .get(address.to_bits().checked_sub(FIRST)? as usize)
            .cloned()
    }

    fn answer(&mut self, query: &[u8]) -> Option<Vec<u8>> {
        let query = Packet::parse(query)
            .ok()
            .filter(|query| !query.has_flags(PacketFlag::RESPONSE))?;
        let question = query.questions.first()?.clone();
        let mut reply = Packet::new_reply(query.id());
        reply.set_flags(PacketFlag::RECURSION_DESIRED | PacketFlag::RECURSION_AVAILABLE);
        match (question.qname.to_string().parse(), question.qtype) {
            (Ok(HostName::Name(name)), QTYPE::TYPE(TYPE::A)) => {
                let is_own = name == "localhost" || name.ends_with(".localhost");
                let address = if is_own {
                    Ipv4Addr::LOCALHOST
                } else {
                    self.address_of(&name)
                };
                reply.answers.push(ResourceRecord::new(
                    question.qname.clone(),
                    CLASS::IN,
                    60,
                    RData::A(address.into()),
                ));
            }
            (Ok(_), _) => {}
            (Err(_), _) => *reply.rcode_mut() = RCODE::NameError,
        }
        reply.questions.push(question);
        reply.build_bytes_vec().ok()
    }
}

pub async fn serve(gateway: Arc<Gateway>, socket: UdpSocket) {
    let mut query = [0; 512];
    loop {
        if let Ok((length, from)) = socket.recv_from(&mut query).await {
            let reply = gateway.names.lock().answer(&query[..length]);
            _ = reply.map(|reply| socket.try_send_to(&reply, from));
        }
        tokio::task::yield_now().await;
    }
}
