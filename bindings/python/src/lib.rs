//! The native part of the `flowhub` Python package.
