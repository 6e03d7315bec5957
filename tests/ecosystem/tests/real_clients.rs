//! The `curl` and `openssl` programs against the HTTPS example.

use std::fs;
use std::io::Write;
use std::process::{Command, Stdio};

use crate::common::{ChildProcess, build_example, read_stdout};
use crate::support::Result;

#[test]
fn curl_and_openssl_s_client_get_responses_over_tls() -> Result {
    let mut command = build_example("http_server");
    let directory = std::env::temp_dir().join(format!("handbell-{}-pem", std::process::id()));
    let (cert_path, key_path) = (directory.join("cert.pem"), directory.join("key.pem"));
    let key = rcgen::generate_simple_self_signed(["127.0.0.1".into()])?;
    fs::create_dir_all(&directory)?;
    fs::write(&cert_path, key.cert.pem())?;
    fs::write(&key_path, key.signing_key.serialize_pem())?;
    let (_server, addr) =
        ChildProcess::spawn_server(command.arg("127.0.0.1:0").args([&cert_path, &key_path]));

    for (option, version) in [("--http1.1", "1.1"), ("--http2", "2")] {
        let mut curl = Command::new("curl");
        curl.args(["--disable", "--silent", "--show-error", "--noproxy", "*", option]);
        curl.arg("--cacert")
            .arg(&cert_path)
            .args(["--write-out", "%{http_version} %{num_connects}\n"]);
        // The second request reuses the connection.
        let stdout =
            read_stdout(curl.args(["a", "b"].map(|name| format!("https://{addr}/hello/{name}"))));
        assert_eq!(stdout, format!("Hello, a!\n{version} 1\nHello, b!\n{version} 0\n"));
    }

    for version in ["-tls1_2", "-tls1_3"] {
        let mut openssl = Command::new("openssl");
        openssl.args([
            "s_client",
            "-quiet",
            "-verify_return_error",
            version,
            "-connect",
            &addr.to_string(),
        ]);
        openssl.arg("-CAfile").arg(&cert_path);
        let mut child =
            openssl.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn()?;
        child.stdin.take().unwrap().write_all(b"GET / HTTP/1.1\r\nconnection: close\r\n\r\n")?;
        // OpenSSL 3 fails if the connection ends without `close_notify`.
        let output = child.wait_with_output()?;
        assert!(
            output.status.success() && output.stdout.ends_with(b"Hello, world!\n"),
            "{output:?}"
        );
    }
    Ok(fs::remove_dir_all(directory)?)
}
