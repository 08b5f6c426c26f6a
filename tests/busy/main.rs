//! One device shared by a busy service: futures, cancellation, fairness, budgets and failures.
//!
//! No verdict depends on timing. A test stalls the link with `Strict::hold_copies`, or waits for a
//! state under a generous watchdog. The variables of the `suite` target apply here too, and
//! `PINFRAME_SOAK_SECONDS`, `PINFRAME_SOAK_MAX_BYTES` and `PINFRAME_SOAK_WAIT_SECONDS` scale the soaks.

mod support;

mod accountant;
mod budgets;
mod caches;
mod cancellation;
mod errors;
mod fairness;
mod fragments;
mod futures;
mod packing;
mod processes;
mod senders;
mod soak;
mod spilling;
mod statistics;
mod streams;
mod stress;
mod waiters;
