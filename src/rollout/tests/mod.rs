mod decisions;
mod histories;
mod oracle;
mod world;
