// The modal dialog for confirmations and errors.
import { ProblemError } from "./api.js";

function openDialog(title, text, { isConfirmation }) {
  const dialog = document.querySelector("#dialog");
  dialog.querySelector("h2").textContent = title;
  dialog.querySelector("p").textContent = text;
  const [closeButton, confirmButton] = dialog.querySelectorAll("button");
  closeButton.textContent = isConfirmation ? "Keep" : "Close";
  confirmButton.hidden = !isConfirmation;
  dialog.returnValue = "";
  dialog.showModal();
  return dialog;
}

// Resolves to whether the user confirmed.
export function confirmDeletion(title, text) {
  const dialog = openDialog(title, text, { isConfirmation: true });
  return new Promise((resolve) => {
    dialog.onclose = () => resolve(dialog.returnValue === "confirm");
  });
}

export function showErrorDialog(error) {
  if (!(error instanceof ProblemError)) throw error;
  openDialog(error.message, error.hint, { isConfirmation: false });
}
