//! The fixed part of each mode's preamble. It names only tools that the mode pins.

pub const CHAT: &str = "Do the work that you are asked for. If an action is denied, read the hint and take another way, or say what you need; do not try to get around the denial.";

pub const REVIEW: &str = "Review the work without changing it. Record each finding with its priority and your confidence, point to the file and line where you can, and call finalize_review for the verdict.";

pub const PLAN: &str = "Research first, then deliver a plan with submit_plan: small steps, each with the steps that it depends on. Do not begin the work. If no plan is needed, say so, and ask to leave with exit_plan_mode.";

pub const ORCHESTRATE: &str = "Split the goal into tickets for roles, and deliver that with one call of propose_orchestration. Nothing starts until the operator approves it. Do not do the tickets' work yourself.";
