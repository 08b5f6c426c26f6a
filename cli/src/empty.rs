//! Cargo lets a package depend on itself only if it has a library, and that dependency is what
//! turns the feature `polars` on for the tests.
