//! What the OpenAPI document says about each route.

pub struct Description {
    pub tag: &'static str,
    pub summary: &'static str,
    pub details: Option<&'static str>,
    /// The name of the schema of the request's body.
    pub body: Option<&'static str>,
    pub successes: Vec<Success>,
}

/// An answer that is not an error.
pub struct Success {
    pub status: &'static str,
    pub meaning: &'static str,
    /// The name of a schema, or a media type.
    pub content: Option<&'static str>,
}

fn success(status: &'static str, meaning: &'static str, content: Option<&'static str>) -> Success {
    Success {
        status,
        meaning,
        content,
    }
}

/// Panics on a handler that is missing here, so a server with an undescribed route does not start.
#[rustfmt::skip]
pub fn describe(handler: &str) -> Description {
    match handler {
        "check_and_add" => Description {
            tag: "keys",
            summary: "Claim each key",
            details: Some(
                "Only the request that owns a key, or its retry, hears `true`. A key that is \
                 repeated in one\nbatch is new at its first position only.",
            ),
            body: Some("Claim"),
            successes: vec![success("200", "Whether each key is new", Some("New"))],
        },
        "check_and_add_merged" => Description {
            tag: "keys",
            summary: "Make several claims in one request",
            details: Some(
                "Each is the claim that `/check-and-add` makes of that body and \
                 `Idempotency-Key`, and can be\nretried there alone. If one fails, the request \
                 fails, and others may have landed.",
            ),
            body: Some("MergedClaims"),
            successes: vec![success("200", "Each claim's answer, in order", Some("MergedAnswers"))],
        },
        "add" => Description {
            tag: "keys",
            summary: "Claim each key, and count the new ones",
            details: None,
            body: Some("Claim"),
            successes: vec![success("200", "How many keys were new", Some("Added"))],
        },
        "check" => Description {
            tag: "keys",
            summary: "Ask whether each key is stored",
            details: Some("Exact, and changes nothing."),
            body: Some("Keys"),
            successes: vec![
                success("200", "`present`, or `maybe` from the filter alone", Some("Checked")),
            ],
        },
        "lookup" => Description {
            tag: "keys",
            summary: "Ask why each key is a duplicate",
            details: None,
            body: Some("Keys"),
            successes: vec![
                success("200", "What is stored about each key, or `null`", Some("Entries")),
            ],
        },
        "remove" => Description {
            tag: "keys",
            summary: "Forget keys",
            details: Some("Removing by `prefix` needs the admin token."),
            body: Some("Removal"),
            successes: vec![success("200", "How many keys were removed", Some("Removed"))],
        },
        "count" => Description {
            tag: "keys",
            summary: "Count the live keys under a prefix",
            details: Some("Needs the admin token."),
            body: None,
            successes: vec![success("200", "How many there are", Some("KeyCount"))],
        },
        "hosts" => Description {
            tag: "keys",
            summary: "List the hosts with the most keys",
            details: Some(
                "Needs the admin token. It reads the whole set, and leaves out keys that are not \
                 URLs.",
            ),
            body: None,
            successes: vec![success("200", "The hosts, largest first", Some("Hosts"))],
        },
        "export" => Description {
            tag: "keys",
            summary: "Stream live keys",
            details: Some(
                "Needs the admin token. Each line is one JSON value: a string, a number in an \
                 integer set, or\n`{\"hex\": \"...\"}` for a key that is not UTF-8.",
            ),
            body: None,
            successes: vec![
                success("200", "One JSON value per line", Some("application/x-ndjson")),
            ],
        },
        "open_lease" => Description {
            tag: "leases",
            summary: "Open a lease",
            details: Some("Each worker holds one, and renews it."),
            body: Some("NewLease"),
            successes: vec![success("200", "The lease's id", Some("Opened"))],
        },
        "renew_lease" => Description {
            tag: "leases",
            summary: "Give a lease its whole time again",
            details: Some("The answer is 404 once it has lapsed."),
            body: None,
            successes: vec![success("200", "The lease and its time", Some("Renewed"))],
        },
        "release_lease" => Description {
            tag: "leases",
            summary: "Give a lease's unfinished keys back now",
            details: Some("It costs them no attempt."),
            body: None,
            successes: vec![success("204", "The lease has ended, now or before", None)],
        },
        "ack" => Description {
            tag: "leases",
            summary: "Finish keys, whoever holds them",
            details: None,
            body: Some("Ack"),
            successes: vec![success("200", "How many keys were unfinished", Some("Acked"))],
        },
        "fail" => Description {
            tag: "leases",
            summary: "Count a failed attempt at keys that a lease holds",
            details: Some(
                "They become reclaimable after `retry_after`, or are set aside at \
                 `max_attempts`.",
            ),
            body: Some("Failure"),
            successes: vec![success("200", "How many of the keys the lease held", Some("Failed"))],
        },
        "reclaim" => Description {
            tag: "leases",
            summary: "Take reclaimable keys",
            details: Some("Each key goes to exactly one caller."),
            body: Some("Reclaim"),
            successes: vec![success("200", "The keys that this lease now holds", Some("WorkList"))],
        },
        "requeue" => Description {
            tag: "leases",
            summary: "Make set-aside keys reclaimable again",
            details: Some("They keep their payloads, and start with no attempts."),
            body: Some("Requeue"),
            successes: vec![success("200", "How many keys were set aside", Some("Requeued"))],
        },
        "set_aside" => Description {
            tag: "leases",
            summary: "List the keys that are set aside",
            details: Some("Needs the admin token."),
            body: None,
            successes: vec![success("200", "One page of the list", Some("SetAsideList"))],
        },
        "params" => Description {
            tag: "sets",
            summary: "Read the filter's parameters and the set's counts",
            details: None,
            body: None,
            successes: vec![success("200", "The parameters", Some("Params"))],
        },
        "rebuild" => Description {
            tag: "sets",
            summary: "Rebuild the filter in the background",
            details: Some("Needs the admin token. `/params` shows the progress."),
            body: None,
            successes: vec![success("202", "The rebuild has started", Some("Rebuilding"))],
        },
        "list_sets" => Description {
            tag: "sets",
            summary: "List the sets",
            details: None,
            body: None,
            successes: vec![success("200", "Every set, by name", Some("Sets"))],
        },
        "get_set" => Description {
            tag: "sets",
            summary: "Read a set's settings",
            details: None,
            body: None,
            successes: vec![success("200", "The settings", Some("Set"))],
        },
        "put_set" => Description {
            tag: "sets",
            summary: "Create or change a set",
            details: Some(
                "An omitted field keeps its value. Changing a set needs the admin token; a new \
                 filter is built\nonline, and a change to which keys are equal is a 409.",
            ),
            body: Some("SetChange"),
            successes: vec![
                success("200", "The set was there, and has these settings now", Some("Set")),
                success("201", "The set was created", Some("Set")),
            ],
        },
        "delete_set" => Description {
            tag: "sets",
            summary: "Delete a set with all its keys",
            details: Some("Needs the admin token."),
            body: None,
            successes: vec![success("204", "The set is gone", None)],
        },
        "backup" => Description {
            tag: "operations",
            summary: "Stream a backup of every set",
            details: Some("Needs the admin token. `firstseen restore` reads it."),
            body: None,
            successes: vec![success("200", "The backup", Some("application/octet-stream"))],
        },
        "metrics" => Description {
            tag: "operations",
            summary: "Read the Prometheus metrics",
            details: None,
            body: None,
            successes: vec![success("200", "The metrics", Some("text/plain"))],
        },
        "healthz" => Description {
            tag: "operations",
            summary: "Ask whether the process is alive",
            details: None,
            body: None,
            successes: vec![success("200", "It is", Some("Health"))],
        },
        "readyz" => Description {
            tag: "operations",
            summary: "Ask whether claims can be served",
            details: Some("The answer is 503, with the cause, while the store cannot commit."),
            body: None,
            successes: vec![success("200", "They can", Some("Health"))],
        },
        _ => unreachable!("the route {handler} has no description"),
    }
}
