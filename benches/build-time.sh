#!/usr/bin/env bash
# Times clean release builds of a minimal program on handbell and on tokio, interleaved.
# Usage: benches/build-time.sh [ROUND_COUNT]
set -euo pipefail

round_count=${1:-5}
repository=$(cd "$(dirname "$0")/.." && pwd)
work_directory=$(mktemp -d)
trap 'rm -rf "$work_directory"' EXIT

create_package() {
    local name=$1 dependency=$2 body=$3
    mkdir -p "$work_directory/$name/src"
    cat >"$work_directory/$name/Cargo.toml" <<END
[package]
name = "sleep-once"
edition = "2024"

[dependencies]
$name = $dependency
END
    echo "fn main() { let delay = std::time::Duration::from_millis(1); $body }" \
        >"$work_directory/$name/src/main.rs"
    cargo fetch --quiet --manifest-path "$work_directory/$name/Cargo.toml"
}

create_package handbell "{ path = \"$repository\", default-features = false }" \
    'handbell::EventLoop::new().unwrap().block_on(async {
        handbell::spawn(handbell::time::sleep(delay)).await.unwrap()
    })'
create_package tokio '{ version = "1", features = ["net", "rt", "time"] }' \
    'tokio::runtime::LocalRuntime::new().unwrap().block_on(async {
        tokio::task::spawn_local(tokio::time::sleep(delay)).await.unwrap()
    })'

for _ in $(seq "$round_count"); do
    for name in handbell tokio; do
        rm -rf "$work_directory/target"
        TIMEFORMAT="$name: %1R s elapsed, %1U s user"
        time cargo build --quiet --offline --release --target-dir "$work_directory/target" \
            --manifest-path "$work_directory/$name/Cargo.toml"
    done
done
