//! Safe wrappers for the system calls that no library offers. All of the supervisor's `unsafe` is here.

mod listener;
mod misc;

pub use listener::{Answer, Listener, Trapped};
pub use misc::{
    activated_socket, bind_raw, connect_raw, peer_groups, share_one_heap,
    use_built_in_name_services, watch,
};
