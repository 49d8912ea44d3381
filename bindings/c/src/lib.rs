//! flowhub's client as a C library.
