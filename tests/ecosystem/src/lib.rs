//! Runs, as doctests, the documentation whose snippets need this package's dependencies.

#[cfg(doctest)]
#[doc = include_str!("../../../docs/migration.md")]
struct MigrationPage;

#[cfg(doctest)]
#[doc = include_str!("../../../docs/guide.md")]
struct GuidePage;

#[cfg(doctest)]
#[doc = include_str!("../../../src/hyper/module.md")]
struct HyperModule;
