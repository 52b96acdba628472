//! An operator names one service, but a command may concern its group or its dependencies too.

use std::time::Instant;

use rouse_shared::name::ServiceId;

use super::Planner;
use crate::planner::model::{Command, CommandError};
use crate::planner::service::Lifecycle;

impl Planner {
    /// Says why a command would be refused, without following it.
    pub fn check_command(&self, id: &ServiceId, command: Command) -> Result<(), CommandError> {
        self.services.get(id).ok_or(CommandError::Unknown)?.check_command(command)?;
        if command == Command::Sleep { self.check_group_can_sleep(id) } else { Ok(()) }
    }

    pub fn command(
        &mut self,
        id: &ServiceId,
        command: Command,
        now: Instant,
    ) -> Result<(), CommandError> {
        self.check_command(id, command)?;
        let concerned = match command {
            Command::Sleep => self.coordinator.group_of(id),
            Command::Stop => vec![id.clone()],
            Command::Resume | Command::Wake => {
                self.retry_dependencies(id, now);
                vec![id.clone()]
            }
        };
        for member in &concerned {
            self.change(member, |service| service.command(command, now));
        }
        Ok(())
    }

    /// Whoever asks has probably just mended what was wrong, which may be in a dependency.
    fn retry_dependencies(&mut self, id: &ServiceId, now: Instant) {
        for member in self.coordinator.stack_of(id).iter().filter(|member| *member != id) {
            self.change(member, Lifecycle::retry_for_dependent);
        }
        // Otherwise the service would give up at once, on a failure that no longer counts.
        let mut actions = std::mem::take(&mut self.undelivered);
        self.settle(now, &mut actions);
        self.undelivered = actions;
    }

    fn check_group_can_sleep(&self, id: &ServiceId) -> Result<(), CommandError> {
        if let Some(dependent) = self.coordinator.awake_dependent(id) {
            return Err(CommandError::HasDependent(dependent));
        }
        let members = self.coordinator.group_of(id);
        for member in members.iter().filter_map(|member| self.services.get(member)) {
            if !member.is_removed()
                && !member.spec().is_always_there()
                && let Err(cause) = member.check_command(Command::Sleep)
            {
                return Err(CommandError::OfMember(member.spec().id.clone(), cause.into()));
            }
        }
        Ok(())
    }
}
