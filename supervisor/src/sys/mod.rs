//! Safe wrappers for the system calls that no library offers. All of the supervisor's `unsafe` is here.

mod misc;

pub use misc::{activated_socket, peer_groups, share_one_heap, use_built_in_name_services, watch};
