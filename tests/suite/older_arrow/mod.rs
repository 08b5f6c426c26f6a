//! Conversions from and to older versions of arrow-rs. The same cases run for each.

#![allow(clippy::duplicate_mod, reason = "each copy is compiled against other crates")]

#[path = "."]
mod arrow_58 {
    use pinframe::arrow_58 as older;
    mod cases;
}

#[path = "."]
mod arrow_59 {
    use pinframe::arrow_59 as older;
    mod cases;
}
