//! SCRAM users and ACLs of the MSK emulation.

use std::num::NonZeroU32;

use aws_lc_rs::pbkdf2;
use kafka_protocol::messages::CreateAclsRequest;
use kafka_protocol::messages::alter_user_scram_credentials_request::ScramCredentialUpsertion;
use kafka_protocol::messages::create_acls_request::AclCreation;

use crate::{Msk, ScramMechanism, Topic};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum AclOperation {
    All = 2,
    Read = 3,
    Write = 4,
    Describe = 8,
}

pub(super) fn build_acl_request(
    principal: &str,
    operation: AclOperation,
    topic: &Topic,
    permission: i8,
) -> CreateAclsRequest {
    let acl = AclCreation::default()
        .with_resource_type(TOPIC_RESOURCE)
        .with_resource_name(topic.name.clone().into())
        .with_resource_pattern_type(LITERAL)
        .with_principal(principal.to_owned().into())
        .with_host("*".into())
        .with_operation(operation as i8)
        .with_permission_type(permission);
    CreateAclsRequest::default().with_creations(vec![acl])
}

pub(super) fn build_scram_credential(scram: ScramMechanism, user: &str) -> ScramCredentialUpsertion {
    let (mechanism, algorithm, length) = match scram {
        ScramMechanism::Sha256 => (1, pbkdf2::PBKDF2_HMAC_SHA256, 32),
        ScramMechanism::Sha512 => (2, pbkdf2::PBKDF2_HMAC_SHA512, 64),
    };
    let mut salted_password = vec![0; length];
    pbkdf2::derive(algorithm, ITERATIONS, SALT, Msk::get_password(user).as_bytes(), &mut salted_password);
    ScramCredentialUpsertion::default()
        .with_name(user.to_owned().into())
        .with_mechanism(mechanism)
        .with_iterations(ITERATIONS.get() as i32)
        .with_salt(SALT.into())
        .with_salted_password(salted_password.into())
}

const TOPIC_RESOURCE: i8 = 2;
const LITERAL: i8 = 3;
pub(super) const DENY: i8 = 2;
pub(super) const ALLOW: i8 = 3;

/// The minimum that Kafka accepts.
const ITERATIONS: NonZeroU32 = NonZeroU32::new(4096).expect("not zero");
const SALT: &[u8] = b"weir-tests";
