//! Generates the references of settings and of vllm-router's flags.

use super::reloadable::{EFFECTS, Effect};
use super::router::line::DIFFERENT_MEANINGS;
use super::router::table::{FLAGS, Fate, POLICIES, REFUSED_VALUES};
use super::settings::Settings;

#[path = "../../tests/proxy/support/generated.rs"]
mod generated;

#[test]
fn the_settings_reference_is_current() {
    let (mut text, mut section) = (String::new(), None);
    for (setting, (key, effect)) in Settings::command().get_arguments().zip(EFFECTS) {
        if let Some(title) = setting.get_help_heading().filter(|x| section.as_deref() != Some(*x)) {
            text += &format!("\n### {title}\n\n| Key | Default | Meaning |\n|---|---|---|\n");
            section = Some(title.to_owned());
        }
        let help = setting.get_help().unwrap().to_string();
        let (meaning, default) =
            match (help.split_once(" [default: "), setting.get_default_values()) {
                (Some((meaning, default)), _) => (meaning, default.trim_end_matches(']').into()),
                (None, [value]) => (&*help, format!("`{}`", value.display())),
                _ => (&*help, String::new()),
            };
        let names = setting.get_possible_values();
        let names = names.iter().map(|x| format!("`{}`", x.get_name())).collect::<Vec<_>>();
        let has_choices = names.len() > 1 && !setting.is_hide_possible_values_set();
        let choices = if has_choices { format!(": {}", names.join(", ")) } else { String::new() };
        let mark = match effect {
            Effect::Live => "",
            Effect::LiveOnceSet => " (r)",
            Effect::Restart => " (R)",
        };
        text += &format!("| `{key}`{mark} | {default} | {meaning}{choices} |\n");
    }
    generated::assert_generated("configuration.md", &text);
}

#[test]
fn the_router_flags_reference_is_current() {
    let [mut same, mut mapped, mut idle, mut refused] = <[String; 4]>::default();
    for (flag, meaning) in DIFFERENT_MEANINGS {
        same += &format!("| `{flag}` | {meaning} |\n");
    }
    for (flags, fate) in FLAGS {
        let flags =
            flags.iter().map(|(flag, _)| format!("`{flag}`")).collect::<Vec<_>>().join(", ");
        match fate {
            Fate::Mapped { to, .. } => mapped += &format!("| {flags} | `{to}` |\n"),
            Fate::Idle(reason) => idle += &format!("| {flags} | {reason} |\n"),
            Fate::Refused(reason) => refused += &format!("| {flags} | {reason} |\n"),
        }
    }
    for (theirs, ours) in POLICIES {
        mapped += &format!("| The policy `{theirs}` | `{ours}` |\n");
    }
    for (flag, value, reason) in REFUSED_VALUES {
        refused += &format!("| `{flag} {value}` | {reason} |\n");
    }
    let sections = [
        ("Same name, other meaning", "Here", same),
        ("Translated", "Becomes", mapped),
        ("No effect", "Why", idle),
        ("Refused", "Why", refused),
    ];
    let table =
        |(title, column, rows)| format!("\n## {title}\n\n| Flag | {column} |\n|---|---|\n{rows}");
    generated::assert_generated("router-flags.md", &sections.map(table).concat());
}
