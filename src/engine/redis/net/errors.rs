//! Turns a node's errors into messages that tell an operator what to do.

use redis::{RedisError, Value};

use super::address::NodeAddress;

pub fn error_in(reply: &Value) -> Option<RedisError> {
    match reply {
        Value::ServerError(error) => Some(error.clone().into()),
        _ => None,
    }
}

/// The error in the words of the store, or of the operating system.
pub fn words(error: &RedisError) -> String {
    let text = match (error.code(), error.detail()) {
        (Some(code), Some(detail)) => format!("{code} {detail}"),
        _ => error.to_string(),
    };
    // A node quotes the arguments of a command that it does not know, so cut those off.
    let cause = text.split("with args").next().unwrap_or_default();
    cause.trim_end_matches([' ', ',', '.']).into()
}

/// Whether the store's user lacks a permission. Inside a script, Redis does not use `NOPERM`.
pub fn is_denial(error: &RedisError) -> bool {
    error.code() == Some("NOPERM") || words(error).contains("permission")
}

pub fn explain(address: &NodeAddress, error: &RedisError) -> String {
    let words = words(error);
    let with_remedy =
        |state: &str, remedy: &str| format!("the store at {address} {state} ({words}): {remedy}");
    let is_locked_out = error.kind() == redis::ErrorKind::AuthenticationFailed
        || matches!(error.code(), Some("NOAUTH" | "WRONGPASS"));

    if is_locked_out {
        with_remedy(
            "refused the login",
            "check the user and password in its URL",
        )
    } else if is_denial(error) {
        with_remedy("refused a command", "give its user that permission")
    } else if words.contains("UnknownIssuer") {
        with_remedy(
            "is not trusted",
            "name its authority's certificate in SSL_CERT_FILE",
        )
    } else if error.code() == Some("OOM") {
        with_remedy("is full", "raise its `maxmemory`, or remove keys")
    } else if words.contains("max-db-size") {
        with_remedy("is full", "raise its `max-db-size`")
    } else {
        format!("the store at {address} failed: {words}")
    }
}
