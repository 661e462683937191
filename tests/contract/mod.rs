//! The contract that every engine keeps, checked through the real binary.
//!
//! A case is a function of a set that does not exist yet. It becomes one test for each deployment,
//! such as `embedded::claims::a_key_is_new_once`. The deployments are listed in
//! `engine/contract.rs` and `system/redis/contract.rs`.

pub mod claims;
pub mod deployment;
pub mod expiry;
pub mod failures;
pub mod filters;
pub mod leases;
pub mod limits;
pub mod listing;
pub mod removal;
pub mod sets;
pub mod versions;

macro_rules! tests {
    ($file:ident: $($case:ident,)*) => {
        mod $file {$(
            #[test]
            fn $case() {
                let case = crate::contract::$file::$case;
                crate::contract::deployment::run(super::NAME, super::start, stringify!($case), case);
            }
        )*}
    };
}

/// What holds at any number of servers.
macro_rules! any_servers {
    ($name:ident: $start:expr $(, $more:item)*) => {
        mod $name {
            use super::*;
            use crate::contract::tests;

            const NAME: &str = stringify!($name);

            fn start() -> Deployment {
                $start
            }

            tests!(claims:
                a_key_is_new_once,
                a_retry_gets_its_first_answer,
                another_body_is_another_request,
                a_merged_claim_is_retried_alone,
                one_of_two_merged_claims_wins_their_common_key,
                a_bad_key_spares_its_batch,
                any_bytes_are_a_key,
                a_large_batch_keeps_its_order,
                racing_requests_share_no_key,
                racing_retries_all_hear_new,
                urls_are_compared_by_their_rules,
                integers_are_compared_as_numbers,
            );
            tests!(expiry:
                an_expired_key_appears_nowhere,
                a_claims_ttl_overrides_the_sets,
                a_duplicate_does_not_extend_a_key,
                a_key_claimed_again_outlives_its_old_expiry,
                an_unfinished_key_does_not_expire,
                a_key_that_is_set_aside_is_kept_for_its_ttl_from_then,
            );
            tests!(leases:
                keys_are_unfinished_until_acknowledged,
                a_lease_lapses_unless_renewed,
                a_lapsed_lease_claims_nothing,
                work_comes_back_as_first_sent,
                a_reclaim_takes_the_key_from_its_claim,
                a_reclaims_retry_gets_what_it_still_owns,
                an_empty_reclaims_retry_stays_empty,
                a_reclaim_fills_its_limit,
                racing_reclaims_share_no_key,
                a_claim_that_races_a_lapse_is_not_lost,
                queued_keys_wait_for_any_worker,
                a_release_costs_no_attempt,
            );
            tests!(failures:
                each_failure_costs_one_attempt,
                a_failed_key_waits_for_its_retry,
                set_aside_keys_are_listed_in_pages_and_requeued,
                only_the_keys_that_kill_their_workers_are_set_aside,
                lapses_shrink_the_groups_but_blame_nobody,
                a_key_that_claims_a_link_before_each_kill_is_set_aside,
                a_lapse_is_noticed_with_no_request,
            );
            tests!(versions:
                a_key_is_new_again_when_its_version_changes,
                one_of_racing_requests_wins_each_change,
                a_change_takes_its_requests_terms,
                older_work_cannot_finish_newer_work,
            );
            tests!(removal:
                a_removed_key_is_new_again,
                a_prefix_is_plain_text,
                a_prefix_spans_many_pages,
                removing_an_unfinished_key_drops_its_work,
            );
            tests!(listing:
                a_prefix_is_counted_and_exported,
                an_export_keeps_to_a_state,
                hosts_are_counted_over_schemes_ports_and_spellings,
            );
            tests!(sets:
                an_unknown_set_is_not_started,
                a_put_changes_only_what_it_may,
                a_deleted_set_leaves_nothing,
                racing_puts_make_one_set,
                sets_share_neither_keys_nor_leases,
            );
            $($more)*
        }
    };
}

/// The same, and what holds only for a set's sole writer.
macro_rules! one_server {
    ($name:ident: $start:expr) => {
        crate::contract::any_servers!($name: $start,
            tests!(filters: bloom, counting, cuckoo, bitmap, a_rebuild_misses_no_claim,);,
            #[test]
            fn a_restart_keeps_everything() {
                start().restart_and_verify();
            }
        );
    };
}

pub(crate) use {any_servers, one_server, tests};
