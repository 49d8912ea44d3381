//! flowhub's client as a C library. `include/flowhub.h` is generated from these files.
//!
//! Every pointer from C is null or valid as the header describes, which is the safety condition
//! of each exported function. Null is always an error and never a crash. An enum that C passes in
//! is typed as an integer, since C may put any value in it.

#![allow(unsafe_code, reason = "this is the boundary with C")]
#![allow(non_camel_case_types, reason = "types have the names that C knows them by")]

mod batch;
mod body;
mod boundary;
mod client;
mod commands;
mod diagnosis;
mod message;
mod operations;
mod publisher;
mod qos;
mod status;
mod stored;
mod subscriber;
mod waiting;
